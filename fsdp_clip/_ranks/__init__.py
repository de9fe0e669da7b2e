"""Which ranks hold what, and how they talk: axes, layouts, routes and the collectives."""
