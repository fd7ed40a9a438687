"""Predict a schedule's time and memory from a description of the hardware."""
