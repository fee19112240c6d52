# HEAD follows the branch. Once the tag catalogue-1.0.0 exists, write 1.0.0 to pin it.
version: HEAD
