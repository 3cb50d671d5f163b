"""Error rates as defined by ISO/IEC 30107-3, with confidence intervals."""
