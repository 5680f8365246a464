"""How hosts that a plain launcher started find each other, and carry a survey."""
