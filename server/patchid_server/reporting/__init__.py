"""The results of a run as JSON, as terminal text and as an HTML report."""
