"""Passes that let a device run a loop in few launches, however many trips it makes."""
