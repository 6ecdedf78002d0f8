"""Commands that run any model on any corpus with no recipe, by the code of stages 2, 7 and 8."""
