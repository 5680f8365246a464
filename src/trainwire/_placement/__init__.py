"""Where workers go, and why they do not fit: pure functions of a request and a view of the cluster."""
