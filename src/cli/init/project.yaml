# yaml-language-server: $schema=schemas/project.json
# Everything that Towpath makes is recorded under this name, so choose it before the first sync.
name: "PROJECT"
