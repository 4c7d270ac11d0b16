apiVersion: v2
name: tandem
description: A server for vision-language models, in three tiers that scale apart
type: application
version: 0.1.0
appVersion: 0.1.0
# For the sleep before a gateway stops.
kubeVersion: ">=1.30.0-0"
