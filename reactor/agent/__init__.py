"""Agents: one more table for the same loop, and the models, tools and sessions around it."""
