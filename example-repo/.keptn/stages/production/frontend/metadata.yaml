# HEAD follows the branch. Once the tag frontend-1.0.0 exists, write 1.0.0 to pin it.
version: HEAD
