"""The only package that imports torch. It runs in other processes, and nothing outside imports it."""
