"""Publishes weights from one job to others that come and go."""
