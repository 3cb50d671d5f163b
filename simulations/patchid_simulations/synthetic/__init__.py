"""Synthetic ID photos: card generation, attack simulation, scene composition and a camera model."""
