"""The frozen values and messages that the other packages exchange."""
