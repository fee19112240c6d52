version: 1.0.0
dependsOn: [carts, catalogue]
