# yaml-language-server: $schema=../../schemas/service.json
# A service has one source beside this file: manifests/, kustomize/, helm/, service/, terraform/ or targets/.

# Services that must be healthy before this one is rolled out.
dependsOn: []
