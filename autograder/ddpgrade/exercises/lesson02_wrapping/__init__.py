"""Lesson 02: choosing a device, wrapping a model, and keeping its replicas equal."""
