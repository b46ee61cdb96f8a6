"""What was written for a release, or stored by it, still works. Each release's folder is never edited.

3ca1726 is 0.1.0, and bb550a7 is 0.2.0.
"""
