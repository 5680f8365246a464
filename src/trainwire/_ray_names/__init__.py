"""What makes a Ray script work once `ray` is replaced by `trainwire`."""
