version: v2
lint:
  use:
    - STANDARD
  except:
    - SERVICE_SUFFIX # the service is eigenfold.v1.Embedder, not EmbedderService
breaking:
  use:
    - FILE
