"""The only package that touches `ffi`: it checks sizes, and turns statuses into errors."""
