"""Scripts written for Ray, run on trainwire, in one Ray cluster that these tests share."""
