# yaml-language-server: $schema=../../schemas/stage.json
# Objects that name no namespace go here. This is also the default.
namespace: PROJECT-dev

# quota: {cpu: "2", memory: 4Gi}
# cluster: {kubeconfigSecret: dev-cluster}
