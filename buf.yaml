# Field 9 of `Release` had another meaning in commits that were never released.
version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
breaking:
  use:
    - FILE
