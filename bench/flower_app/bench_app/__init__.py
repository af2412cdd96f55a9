"""The Flower app of test_flower_link.py."""
