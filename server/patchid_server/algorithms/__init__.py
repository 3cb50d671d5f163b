"""The algorithms that train the head. `base` has their interface, and `registry` lists them."""
