"""The driver: place, measure, choose, pin, train, watch."""
