apiVersion: v2
name: carts
description: Keeps each customer's shopping cart
version: 1.0.0
