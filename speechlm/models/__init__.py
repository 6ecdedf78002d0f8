"""One package for each family of models, and the exported folder."""
