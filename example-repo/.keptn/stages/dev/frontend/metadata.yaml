version: HEAD
