version: v2
modules:
  - path: proto
lint:
  use: [STANDARD]
  # Gateway, Encoder and Decoder were released under those names.
  except: [SERVICE_SUFFIX]
breaking:
  use: [FILE]
