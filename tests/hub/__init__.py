"""Tests of client/hub, against a mock hub on loopback."""
