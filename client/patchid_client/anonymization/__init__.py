"""Card detection, and masking of the personal data on a card."""
