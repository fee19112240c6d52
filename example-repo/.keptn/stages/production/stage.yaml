quota: {cpu: "4", memory: 4Gi}
