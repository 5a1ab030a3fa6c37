"""Find the cheapest fix: list each layer's options, choose among them, and measure the choice."""
