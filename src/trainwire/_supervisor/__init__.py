"""Takes a run through its attempts: place, measure, start, watch, and recover."""
