# yaml-language-server: $schema=../../../schemas/staged-service.json
# HEAD follows the branch. To pin a version: `git tag hello-1.0.0`, then write 1.0.0 here.
version: HEAD
