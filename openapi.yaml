openapi: 3.1.0
info: {title: layerserve, summary: Serves TensorFlow.js and Keras models as they are, version: 0.1.0}
paths:
  /v2/health/live:
    get:
      tags: [operations]
      summary: Check whether the server is running
      operationId: is_live
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/LivenessResponse'}
        default: {$ref: '#/components/responses/Error'}
  /v2/health/ready:
    get:
      tags: [operations]
      summary: Check whether the default versions of the models are loaded and warmed up
      operationId: is_ready
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/ReadinessResponse'}
        '503':
          description: Service Unavailable
          content:
            application/json:
              schema: {$ref: '#/components/schemas/ReadinessResponse'}
        default: {$ref: '#/components/responses/Error'}
  /v1/models/{name}/labels/{label}:
    get:
      tags: [inference]
      summary: Get the state of a model's versions (by label)
      operationId: get_status_by_label
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/ModelStatusResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: label
        in: path
        required: true
        schema: {type: string}
        example: stable
        description: A label that names a version
    put:
      tags: [models]
      summary: Point a label at a version. A staged version must pass the quality gate
      operationId: set_label
      parameters:
      - name: name
        in: path
        required: true
        schema:
          type: string
          examples: [digits]
        description: The model's name
      - name: label
        in: path
        required: true
        schema:
          type: string
          examples: [stable]
        description: A label that names a version
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/RoutingResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409':
          description: The model is read-only, or the version failed the quality gate
          content:
            application/json:
              schema: {$ref: '#/components/schemas/GateErrorResponse'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/LabelRequest'}
    delete:
      tags: [models]
      summary: Remove a label. Its version is not deleted
      operationId: delete_label
      parameters:
      - name: name
        in: path
        required: true
        schema:
          type: string
          examples: [digits]
        description: The model's name
      - name: label
        in: path
        required: true
        schema:
          type: string
          examples: [stable]
        description: A label that names a version
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/LabelsResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
  /v1/models/{name}/versions/{version}:
    get:
      tags: [inference]
      summary: Get the state of a model's versions (by version)
      operationId: get_status_by_version
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/ModelStatusResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
    delete:
      tags: [models]
      summary: Delete a version and the labels that point to it
      operationId: delete_version
      parameters:
      - name: name
        in: path
        required: true
        schema:
          type: string
          examples: [digits]
        description: The model's name
      - name: version
        in: path
        required: true
        schema:
          type: integer
          minimum: 0
          exclusiveMaximum: 9223372036854775808
          examples: [1]
        description: A version of the model
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/DeleteResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409': {$ref: '#/components/responses/Error409'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      description: If it was the default, the previous default replaces it. A staged or rolled back version never does.
  /v1/models/{name}:
    get:
      tags: [inference]
      summary: Get the state of a model's versions
      operationId: get_status
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/ModelStatusResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
    delete:
      tags: [models]
      summary: Delete a model with all of its versions, labels, settings and its quality gate
      operationId: delete_model
      parameters:
      - name: name
        in: path
        required: true
        schema:
          type: string
          examples: [digits]
        description: The model's name
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/DeleteResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409': {$ref: '#/components/responses/Error409'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
    post:
      tags: [models]
      summary: Load a new version
      operationId: load_model
      parameters:
      - name: name
        in: path
        required: true
        schema:
          type: string
          examples: [digits]
        description: The model's name
      - name: strict
        in: query
        required: false
        schema: {type: boolean, default: true}
        description: If false, accept missing and extra weights, and list them
      - name: initialize
        in: query
        required: false
        schema: {type: boolean, default: false}
        description: Accept a topology with no weights
      - name: seed
        in: query
        required: false
        schema: {type: integer, minimum: 0, exclusiveMaximum: 2147483648, default: 0}
        description: The seed for the weights that are initialized
      - name: promote
        in: query
        required: false
        schema: {type: boolean}
        description: Make the version the default. True by default, unless initialize or label is set
      - name: label
        in: query
        required: false
        schema:
          type: array
          items: {type: string}
        description: A label to point at the version, if it passes the quality gate
      - name: wait
        in: query
        required: false
        schema: {type: boolean, default: true}
        description: If false, return a job that reports the download's progress
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/LoadResponse'}
        '202':
          description: With wait=false
          content:
            application/json:
              schema: {$ref: '#/components/schemas/JobAcceptedResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409':
          description: The model is read-only, or the version failed the quality gate
          content:
            application/json:
              schema: {$ref: '#/components/schemas/GateErrorResponse'}
        '413': {$ref: '#/components/responses/Error413'}
        '507': {$ref: '#/components/responses/Error507'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      requestBody:
        required: true
        content:
          multipart/form-data:
            schema:
              type: object
              required: [files]
              properties:
                files:
                  type: array
                  items: {type: string, format: binary}
          application/json:
            schema: {$ref: '#/components/schemas/LoadRequest'}
      description: The body is JSON, or the model's files or one zip of them under any field names. The response is sent once
        the version is durable and ready to serve. A failed load changes nothing.
  /v1/models/{name}/labels/{label}/metadata:
    get:
      tags: [inference]
      summary: Get a model's inputs and outputs, as TensorFlow signatures (by label)
      operationId: get_metadata_by_label
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/SignatureMetadataResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: label
        in: path
        required: true
        schema: {type: string}
        example: stable
        description: A label that names a version
  /v1/models/{name}/versions/{version}/metadata:
    get:
      tags: [inference]
      summary: Get a model's inputs and outputs, as TensorFlow signatures (by version)
      operationId: get_metadata_by_version
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/SignatureMetadataResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
  /v1/models/{name}/metadata:
    get:
      tags: [inference]
      summary: Get a model's inputs and outputs, as TensorFlow signatures
      operationId: get_metadata
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/SignatureMetadataResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
  /v1/models/{name}/labels/{label}/openapi.json:
    get:
      tags: [inference]
      summary: Get an OpenAPI document for this model, with its own input names and shapes (by label)
      operationId: get_model_schema_by_label
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {type: object, additionalProperties: true, title: Response Get Model Schema By Label}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: label
        in: path
        required: true
        schema: {type: string}
        example: stable
        description: A label that names a version
  /v1/models/{name}/versions/{version}/openapi.json:
    get:
      tags: [inference]
      summary: Get an OpenAPI document for this model, with its own input names and shapes (by version)
      operationId: get_model_schema_by_version
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {type: object, additionalProperties: true, title: Response Get Model Schema By Version}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
  /v1/models/{name}/openapi.json:
    get:
      tags: [inference]
      summary: Get an OpenAPI document for this model, with its own input names and shapes
      operationId: get_model_schema
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {type: object, additionalProperties: true, title: Response Get Model Schema}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
  /v1/models/{name}/labels/{label}:predict:
    post:
      tags: [inference]
      summary: Predict (by label)
      operationId: predict_by_label
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/PredictResponse'}
            application/x-ndjson:
              schema: {type: string, format: binary}
            text/csv:
              schema: {type: string, format: binary}
            application/x-npy:
              schema: {type: string, format: binary}
            application/x-npz:
              schema: {type: string, format: binary}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '408': {$ref: '#/components/responses/Error408'}
        '413': {$ref: '#/components/responses/Error413'}
        '415': {$ref: '#/components/responses/Error415'}
        '429': {$ref: '#/components/responses/Error429'}
        '504': {$ref: '#/components/responses/Error504'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: label
        in: path
        required: true
        schema: {type: string}
        example: stable
        description: A label that names a version
      - name: target
        in: query
        description: The column, key or array that holds the targets, by name or by 1-based position
        schema:
          items: {type: string}
          type: array
      - name: columns
        in: query
        description: The CSV columns that are the model's inputs, in order
        schema:
          items: {type: string}
          type: array
      - name: keep
        in: query
        description: 'For predictions: the columns or record fields to copy to the front of each output row'
        schema:
          items: {type: string}
          type: array
      - name: weight
        in: query
        description: The column that holds the sample weights
        schema: {type: string}
      - name: header
        in: query
        description: 'Whether a CSV file has a header. Default: detected from its rows'
        schema: {type: boolean}
      - name: decimal
        in: query
        description: A CSV file's decimal separator, if it is ambiguous
        schema:
          enum: [., ',']
          type: string
      - name: scaling
        in: query
        description: 'The pixel range that the model expects. Default: from the model or its settings'
        schema:
          enum: [0..255, 0..1, -1..1, torch, caffe]
          type: string
      - name: resize
        in: query
        description: How an image is resized to the input shape
        schema:
          enum: [stretch, crop, pad]
          type: string
      - name: interpolation
        in: query
        description: 'The filter that resizes an image. Default: from the model or its settings, or else bilinear'
        schema:
          enum: [bilinear, nearest, bicubic, antialias]
          type: string
      - name: class_order
        in: query
        description: The order of the classes, for image directories that are named by numbers
        schema:
          enum: [alphabetical, numeric]
          type: string
      - name: outputs
        in: query
        description: Layers to return instead of the model's outputs
        schema:
          items: {type: string}
          type: array
      - name: top_k
        in: query
        description: Return each example's best classes, with their labels
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: batch_size
        in: query
        description: Rows per batch, for a model whose rows interact. 32 by default
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: steps
        in: query
        description: 'For CSV, NDJSON and zip: stop after this many batches'
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: timeout
        in: query
        description: A deadline in seconds, if shorter than the server's
        schema: {exclusiveMinimum: 0, type: number}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/PredictRequest'}
          application/x-ndjson:
            schema: {type: string, format: binary}
          text/csv:
            schema: {type: string, format: binary}
          application/x-npy:
            schema: {type: string, format: binary}
          application/x-npz:
            schema: {type: string, format: binary}
          image/png:
            schema: {type: string, format: binary}
          image/jpeg:
            schema: {type: string, format: binary}
      description: The body is JSON, a NumPy file, a PNG or JPEG file (raw, or several in a multipart form), or a CSV or NDJSON
        data set of any size. The response is in the body's format, or JSON for images; `Accept` chooses another.
  /v1/models/{name}/versions/{version}:predict:
    post:
      tags: [inference]
      summary: Predict (by version)
      operationId: predict_by_version
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/PredictResponse'}
            application/x-ndjson:
              schema: {type: string, format: binary}
            text/csv:
              schema: {type: string, format: binary}
            application/x-npy:
              schema: {type: string, format: binary}
            application/x-npz:
              schema: {type: string, format: binary}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '408': {$ref: '#/components/responses/Error408'}
        '413': {$ref: '#/components/responses/Error413'}
        '415': {$ref: '#/components/responses/Error415'}
        '429': {$ref: '#/components/responses/Error429'}
        '504': {$ref: '#/components/responses/Error504'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
      - name: target
        in: query
        description: The column, key or array that holds the targets, by name or by 1-based position
        schema:
          items: {type: string}
          type: array
      - name: columns
        in: query
        description: The CSV columns that are the model's inputs, in order
        schema:
          items: {type: string}
          type: array
      - name: keep
        in: query
        description: 'For predictions: the columns or record fields to copy to the front of each output row'
        schema:
          items: {type: string}
          type: array
      - name: weight
        in: query
        description: The column that holds the sample weights
        schema: {type: string}
      - name: header
        in: query
        description: 'Whether a CSV file has a header. Default: detected from its rows'
        schema: {type: boolean}
      - name: decimal
        in: query
        description: A CSV file's decimal separator, if it is ambiguous
        schema:
          enum: [., ',']
          type: string
      - name: scaling
        in: query
        description: 'The pixel range that the model expects. Default: from the model or its settings'
        schema:
          enum: [0..255, 0..1, -1..1, torch, caffe]
          type: string
      - name: resize
        in: query
        description: How an image is resized to the input shape
        schema:
          enum: [stretch, crop, pad]
          type: string
      - name: interpolation
        in: query
        description: 'The filter that resizes an image. Default: from the model or its settings, or else bilinear'
        schema:
          enum: [bilinear, nearest, bicubic, antialias]
          type: string
      - name: class_order
        in: query
        description: The order of the classes, for image directories that are named by numbers
        schema:
          enum: [alphabetical, numeric]
          type: string
      - name: outputs
        in: query
        description: Layers to return instead of the model's outputs
        schema:
          items: {type: string}
          type: array
      - name: top_k
        in: query
        description: Return each example's best classes, with their labels
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: batch_size
        in: query
        description: Rows per batch, for a model whose rows interact. 32 by default
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: steps
        in: query
        description: 'For CSV, NDJSON and zip: stop after this many batches'
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: timeout
        in: query
        description: A deadline in seconds, if shorter than the server's
        schema: {exclusiveMinimum: 0, type: number}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/PredictRequest'}
          application/x-ndjson:
            schema: {type: string, format: binary}
          text/csv:
            schema: {type: string, format: binary}
          application/x-npy:
            schema: {type: string, format: binary}
          application/x-npz:
            schema: {type: string, format: binary}
          image/png:
            schema: {type: string, format: binary}
          image/jpeg:
            schema: {type: string, format: binary}
      description: The body is JSON, a NumPy file, a PNG or JPEG file (raw, or several in a multipart form), or a CSV or NDJSON
        data set of any size. The response is in the body's format, or JSON for images; `Accept` chooses another.
  /v1/models/{name}:predict:
    post:
      tags: [inference]
      summary: Predict
      operationId: predict
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/PredictResponse'}
            application/x-ndjson:
              schema: {type: string, format: binary}
            text/csv:
              schema: {type: string, format: binary}
            application/x-npy:
              schema: {type: string, format: binary}
            application/x-npz:
              schema: {type: string, format: binary}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '408': {$ref: '#/components/responses/Error408'}
        '413': {$ref: '#/components/responses/Error413'}
        '415': {$ref: '#/components/responses/Error415'}
        '429': {$ref: '#/components/responses/Error429'}
        '504': {$ref: '#/components/responses/Error504'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: target
        in: query
        description: The column, key or array that holds the targets, by name or by 1-based position
        schema:
          items: {type: string}
          type: array
      - name: columns
        in: query
        description: The CSV columns that are the model's inputs, in order
        schema:
          items: {type: string}
          type: array
      - name: keep
        in: query
        description: 'For predictions: the columns or record fields to copy to the front of each output row'
        schema:
          items: {type: string}
          type: array
      - name: weight
        in: query
        description: The column that holds the sample weights
        schema: {type: string}
      - name: header
        in: query
        description: 'Whether a CSV file has a header. Default: detected from its rows'
        schema: {type: boolean}
      - name: decimal
        in: query
        description: A CSV file's decimal separator, if it is ambiguous
        schema:
          enum: [., ',']
          type: string
      - name: scaling
        in: query
        description: 'The pixel range that the model expects. Default: from the model or its settings'
        schema:
          enum: [0..255, 0..1, -1..1, torch, caffe]
          type: string
      - name: resize
        in: query
        description: How an image is resized to the input shape
        schema:
          enum: [stretch, crop, pad]
          type: string
      - name: interpolation
        in: query
        description: 'The filter that resizes an image. Default: from the model or its settings, or else bilinear'
        schema:
          enum: [bilinear, nearest, bicubic, antialias]
          type: string
      - name: class_order
        in: query
        description: The order of the classes, for image directories that are named by numbers
        schema:
          enum: [alphabetical, numeric]
          type: string
      - name: outputs
        in: query
        description: Layers to return instead of the model's outputs
        schema:
          items: {type: string}
          type: array
      - name: top_k
        in: query
        description: Return each example's best classes, with their labels
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: batch_size
        in: query
        description: Rows per batch, for a model whose rows interact. 32 by default
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: steps
        in: query
        description: 'For CSV, NDJSON and zip: stop after this many batches'
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: timeout
        in: query
        description: A deadline in seconds, if shorter than the server's
        schema: {exclusiveMinimum: 0, type: number}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/PredictRequest'}
          application/x-ndjson:
            schema: {type: string, format: binary}
          text/csv:
            schema: {type: string, format: binary}
          application/x-npy:
            schema: {type: string, format: binary}
          application/x-npz:
            schema: {type: string, format: binary}
          image/png:
            schema: {type: string, format: binary}
          image/jpeg:
            schema: {type: string, format: binary}
      description: The body is JSON, a NumPy file, a PNG or JPEG file (raw, or several in a multipart form), or a CSV or NDJSON
        data set of any size. The response is in the body's format, or JSON for images; `Accept` chooses another.
  /v1/models/{name}/labels/{label}:evaluate:
    post:
      tags: [inference]
      summary: Evaluate on labeled data (by label)
      operationId: evaluate_by_label
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/EvaluateResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '413': {$ref: '#/components/responses/Error413'}
        '415': {$ref: '#/components/responses/Error415'}
        '429': {$ref: '#/components/responses/Error429'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: label
        in: path
        required: true
        schema: {type: string}
        example: stable
        description: A label that names a version
      - name: loss
        in: query
        description: 'The loss. Default: the model''s saved loss'
        schema: {type: string}
      - name: metrics
        in: query
        description: 'Metrics that ignore the sample weights. Default: the model''s saved metrics'
        schema:
          type: array
          items: {type: string}
      - name: weighted_metrics
        in: query
        description: 'Metrics that use the sample weights. Default: the model''s saved weighted metrics'
        schema:
          type: array
          items: {type: string}
      - name: loss_weights
        in: query
        description: 'The factor of each output''s loss: one number, a list, or an object by output name'
        schema: {type: string}
      - name: batch_size
        in: query
        description: 'Rows per batch. Default: the model''s fixed batch size, or 32'
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: steps
        in: query
        description: The maximum number of batches
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: confusion_matrix
        in: query
        description: Add the confusion matrix and per-class metrics
        schema: {default: false, type: boolean}
      - name: target
        in: query
        description: The column, key or array that holds the targets, by name or by 1-based position
        schema:
          type: array
          items: {type: string}
      - name: columns
        in: query
        description: The CSV columns that are the model's inputs, in order
        schema:
          type: array
          items: {type: string}
      - name: keep
        in: query
        description: 'For predictions: the columns or record fields to copy to the front of each output row'
        schema:
          type: array
          items: {type: string}
      - name: weight
        in: query
        description: The column that holds the sample weights
        schema: {type: string}
      - name: header
        in: query
        description: 'Whether a CSV file has a header. Default: detected from its rows'
        schema: {type: boolean}
      - name: decimal
        in: query
        description: A CSV file's decimal separator, if it is ambiguous
        schema:
          enum: [., ',']
          type: string
      - name: scaling
        in: query
        description: 'The pixel range that the model expects. Default: from the model or its settings'
        schema:
          enum: [0..255, 0..1, -1..1, torch, caffe]
          type: string
      - name: resize
        in: query
        description: How an image is resized to the input shape
        schema:
          enum: [stretch, crop, pad]
          type: string
      - name: interpolation
        in: query
        description: 'The filter that resizes an image. Default: from the model or its settings, or else bilinear'
        schema:
          enum: [bilinear, nearest, bicubic, antialias]
          type: string
      - name: class_order
        in: query
        description: The order of the classes, for image directories that are named by numbers
        schema:
          enum: [alphabetical, numeric]
          type: string
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/EvaluateRequest'}
          text/csv:
            schema: {type: string, format: binary}
          application/x-ndjson:
            schema: {type: string, format: binary}
          application/x-npz:
            schema: {type: string, format: binary}
          application/zip:
            schema: {type: string, format: binary}
      description: The body is JSON, an npz file, a zip of images with a directory per class, or a CSV or NDJSON data set
        of any size. An option in a JSON body overrides the query parameter of the same name.
  /v1/models/{name}/versions/{version}:evaluate:
    post:
      tags: [inference]
      summary: Evaluate on labeled data (by version)
      operationId: evaluate_by_version
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/EvaluateResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '413': {$ref: '#/components/responses/Error413'}
        '415': {$ref: '#/components/responses/Error415'}
        '429': {$ref: '#/components/responses/Error429'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
      - name: loss
        in: query
        description: 'The loss. Default: the model''s saved loss'
        schema: {type: string}
      - name: metrics
        in: query
        description: 'Metrics that ignore the sample weights. Default: the model''s saved metrics'
        schema:
          type: array
          items: {type: string}
      - name: weighted_metrics
        in: query
        description: 'Metrics that use the sample weights. Default: the model''s saved weighted metrics'
        schema:
          type: array
          items: {type: string}
      - name: loss_weights
        in: query
        description: 'The factor of each output''s loss: one number, a list, or an object by output name'
        schema: {type: string}
      - name: batch_size
        in: query
        description: 'Rows per batch. Default: the model''s fixed batch size, or 32'
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: steps
        in: query
        description: The maximum number of batches
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: confusion_matrix
        in: query
        description: Add the confusion matrix and per-class metrics
        schema: {default: false, type: boolean}
      - name: target
        in: query
        description: The column, key or array that holds the targets, by name or by 1-based position
        schema:
          type: array
          items: {type: string}
      - name: columns
        in: query
        description: The CSV columns that are the model's inputs, in order
        schema:
          type: array
          items: {type: string}
      - name: keep
        in: query
        description: 'For predictions: the columns or record fields to copy to the front of each output row'
        schema:
          type: array
          items: {type: string}
      - name: weight
        in: query
        description: The column that holds the sample weights
        schema: {type: string}
      - name: header
        in: query
        description: 'Whether a CSV file has a header. Default: detected from its rows'
        schema: {type: boolean}
      - name: decimal
        in: query
        description: A CSV file's decimal separator, if it is ambiguous
        schema:
          enum: [., ',']
          type: string
      - name: scaling
        in: query
        description: 'The pixel range that the model expects. Default: from the model or its settings'
        schema:
          enum: [0..255, 0..1, -1..1, torch, caffe]
          type: string
      - name: resize
        in: query
        description: How an image is resized to the input shape
        schema:
          enum: [stretch, crop, pad]
          type: string
      - name: interpolation
        in: query
        description: 'The filter that resizes an image. Default: from the model or its settings, or else bilinear'
        schema:
          enum: [bilinear, nearest, bicubic, antialias]
          type: string
      - name: class_order
        in: query
        description: The order of the classes, for image directories that are named by numbers
        schema:
          enum: [alphabetical, numeric]
          type: string
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/EvaluateRequest'}
          text/csv:
            schema: {type: string, format: binary}
          application/x-ndjson:
            schema: {type: string, format: binary}
          application/x-npz:
            schema: {type: string, format: binary}
          application/zip:
            schema: {type: string, format: binary}
      description: The body is JSON, an npz file, a zip of images with a directory per class, or a CSV or NDJSON data set
        of any size. An option in a JSON body overrides the query parameter of the same name.
  /v1/models/{name}:evaluate:
    post:
      tags: [inference]
      summary: Evaluate on labeled data
      operationId: evaluate
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/EvaluateResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '413': {$ref: '#/components/responses/Error413'}
        '415': {$ref: '#/components/responses/Error415'}
        '429': {$ref: '#/components/responses/Error429'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: loss
        in: query
        description: 'The loss. Default: the model''s saved loss'
        schema: {type: string}
      - name: metrics
        in: query
        description: 'Metrics that ignore the sample weights. Default: the model''s saved metrics'
        schema:
          type: array
          items: {type: string}
      - name: weighted_metrics
        in: query
        description: 'Metrics that use the sample weights. Default: the model''s saved weighted metrics'
        schema:
          type: array
          items: {type: string}
      - name: loss_weights
        in: query
        description: 'The factor of each output''s loss: one number, a list, or an object by output name'
        schema: {type: string}
      - name: batch_size
        in: query
        description: 'Rows per batch. Default: the model''s fixed batch size, or 32'
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: steps
        in: query
        description: The maximum number of batches
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: confusion_matrix
        in: query
        description: Add the confusion matrix and per-class metrics
        schema: {default: false, type: boolean}
      - name: target
        in: query
        description: The column, key or array that holds the targets, by name or by 1-based position
        schema:
          type: array
          items: {type: string}
      - name: columns
        in: query
        description: The CSV columns that are the model's inputs, in order
        schema:
          type: array
          items: {type: string}
      - name: keep
        in: query
        description: 'For predictions: the columns or record fields to copy to the front of each output row'
        schema:
          type: array
          items: {type: string}
      - name: weight
        in: query
        description: The column that holds the sample weights
        schema: {type: string}
      - name: header
        in: query
        description: 'Whether a CSV file has a header. Default: detected from its rows'
        schema: {type: boolean}
      - name: decimal
        in: query
        description: A CSV file's decimal separator, if it is ambiguous
        schema:
          enum: [., ',']
          type: string
      - name: scaling
        in: query
        description: 'The pixel range that the model expects. Default: from the model or its settings'
        schema:
          enum: [0..255, 0..1, -1..1, torch, caffe]
          type: string
      - name: resize
        in: query
        description: How an image is resized to the input shape
        schema:
          enum: [stretch, crop, pad]
          type: string
      - name: interpolation
        in: query
        description: 'The filter that resizes an image. Default: from the model or its settings, or else bilinear'
        schema:
          enum: [bilinear, nearest, bicubic, antialias]
          type: string
      - name: class_order
        in: query
        description: The order of the classes, for image directories that are named by numbers
        schema:
          enum: [alphabetical, numeric]
          type: string
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/EvaluateRequest'}
          text/csv:
            schema: {type: string, format: binary}
          application/x-ndjson:
            schema: {type: string, format: binary}
          application/x-npz:
            schema: {type: string, format: binary}
          application/zip:
            schema: {type: string, format: binary}
      description: The body is JSON, an npz file, a zip of images with a directory per class, or a CSV or NDJSON data set
        of any size. An option in a JSON body overrides the query parameter of the same name.
  /v2:
    get:
      tags: [v2]
      summary: Get the server's version and extensions
      operationId: get_server_metadata
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/ServerMetadataResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
  /v2/models/{name}/versions/{version}/ready:
    get:
      tags: [v2]
      summary: Get whether a model can predict. A version that is not in memory is loaded first (by version)
      operationId: is_model_ready_by_version
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/ModelReadyResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '503':
          content:
            application/json:
              schema: {$ref: '#/components/schemas/ModelReadyResponse'}
          description: Service Unavailable
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
  /v2/models/{name}/ready:
    get:
      tags: [v2]
      summary: Get whether a model can predict. A version that is not in memory is loaded first
      operationId: is_model_ready
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/ModelReadyResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '503':
          content:
            application/json:
              schema: {$ref: '#/components/schemas/ModelReadyResponse'}
          description: Service Unavailable
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
  /v2/models/{name}/versions/{version}:
    get:
      tags: [v2]
      summary: Get a model's versions, inputs and outputs (by version)
      operationId: get_v2_metadata_by_version
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/ModelMetadataResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
  /v2/models/{name}:
    get:
      tags: [v2]
      summary: Get a model's versions, inputs and outputs
      operationId: get_v2_metadata
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/ModelMetadataResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
  /v2/models/{name}/versions/{version}/config:
    get:
      tags: [v2]
      summary: Get a model's configuration, in Triton's form (by version)
      operationId: get_v2_config_by_version
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/ModelConfigResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
  /v2/models/{name}/config:
    get:
      tags: [v2]
      summary: Get a model's configuration, in Triton's form
      operationId: get_v2_config
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/ModelConfigResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
  /v2/models/{name}/versions/{version}/infer:
    post:
      tags: [v2]
      summary: Predict, in the Open Inference Protocol (by version)
      operationId: infer_by_version
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/InferResponse'}
            application/octet-stream:
              schema: {type: string, format: binary}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '408': {$ref: '#/components/responses/Error408'}
        '413': {$ref: '#/components/responses/Error413'}
        '415': {$ref: '#/components/responses/Error415'}
        '429': {$ref: '#/components/responses/Error429'}
        '504': {$ref: '#/components/responses/Error504'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
      - name: scaling
        in: query
        description: 'The pixel range that the model expects. Default: from the model or its settings'
        schema:
          enum: [0..255, 0..1, -1..1, torch, caffe]
          type: string
      - name: resize
        in: query
        description: How an image is resized to the input shape
        schema:
          enum: [stretch, crop, pad]
          type: string
      - name: interpolation
        in: query
        description: 'The filter that resizes an image. Default: from the model or its settings, or else bilinear'
        schema:
          enum: [bilinear, nearest, bicubic, antialias]
          type: string
      - name: timeout
        in: query
        description: A deadline in seconds, if shorter than the server's
        schema: {exclusiveMinimum: 0, type: number}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/InferRequest'}
      description: With the header Inference-Header-Content-Length, that many bytes of JSON are followed by binary tensors.
  /v2/models/{name}/infer:
    post:
      tags: [v2]
      summary: Predict, in the Open Inference Protocol
      operationId: infer
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/InferResponse'}
            application/octet-stream:
              schema: {type: string, format: binary}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '408': {$ref: '#/components/responses/Error408'}
        '413': {$ref: '#/components/responses/Error413'}
        '415': {$ref: '#/components/responses/Error415'}
        '429': {$ref: '#/components/responses/Error429'}
        '504': {$ref: '#/components/responses/Error504'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: scaling
        in: query
        description: 'The pixel range that the model expects. Default: from the model or its settings'
        schema:
          enum: [0..255, 0..1, -1..1, torch, caffe]
          type: string
      - name: resize
        in: query
        description: How an image is resized to the input shape
        schema:
          enum: [stretch, crop, pad]
          type: string
      - name: interpolation
        in: query
        description: 'The filter that resizes an image. Default: from the model or its settings, or else bilinear'
        schema:
          enum: [bilinear, nearest, bicubic, antialias]
          type: string
      - name: timeout
        in: query
        description: A deadline in seconds, if shorter than the server's
        schema: {exclusiveMinimum: 0, type: number}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/InferRequest'}
      description: With the header Inference-Header-Content-Length, that many bytes of JSON are followed by binary tensors.
  /v2/repository/index:
    post:
      tags: [v2]
      summary: List every version of every model
      operationId: get_repository_index
      requestBody:
        content:
          application/json:
            schema: {$ref: '#/components/schemas/RepositoryIndexRequest'}
        required: false
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema:
                items: {$ref: '#/components/schemas/RepositoryIndexEntry'}
                type: array
                title: Response Get Repository Index
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
  /v2/repository/models/{name}/load:
    post:
      tags: [v2]
      summary: Load a model again, or a new version from the files in the request
      operationId: load_from_repository
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {type: object, additionalProperties: true, title: Response Load From Repository}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409': {$ref: '#/components/responses/Error409'}
        '413': {$ref: '#/components/responses/Error413'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      requestBody:
        required: false
        content:
          application/json:
            schema: {$ref: '#/components/schemas/RepositoryRequest'}
      description: The server numbers the version, and a model's configuration always comes from its files.
  /v2/repository/models/{name}/unload:
    post:
      tags: [v2]
      summary: Stop serving a model and free its memory. Nothing is erased
      operationId: unload_from_repository
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {type: object, additionalProperties: true, title: Response Unload From Repository}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409': {$ref: '#/components/responses/Error409'}
        '413': {$ref: '#/components/responses/Error413'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      requestBody:
        required: false
        content:
          application/json:
            schema: {$ref: '#/components/schemas/RepositoryRequest'}
  /metrics:
    get:
      tags: [operations]
      summary: Get the Prometheus metrics of all workers
      operationId: get_metrics
      parameters:
      - name: model
        in: query
        required: false
        schema: {type: string}
        description: Only this model's series
      responses:
        '200':
          description: Successful Response
          content:
            text/plain:
              schema: {type: string}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
  /v1/models:
    get:
      tags: [models]
      summary: List the models
      operationId: list_models
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/ModelListResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
  /v1/models/{name}/versions:
    get:
      tags: [models]
      summary: List a model's versions, with its labels, settings and quality gate
      operationId: list_versions
      parameters:
      - name: name
        in: path
        required: true
        schema:
          type: string
          examples: [digits]
        description: The model's name
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/ModelDetailsResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
  /v1/models/{name}/settings:
    get:
      tags: [models]
      summary: Get the settings that were set through the API
      operationId: get_settings
      parameters:
      - name: name
        in: path
        required: true
        schema:
          type: string
          examples: [digits]
        description: The model's name
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/InputSettings'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
    put:
      tags: [models]
      summary: Replace all of a model's settings. They are validated against the default version
      operationId: set_settings
      parameters:
      - name: name
        in: path
        required: true
        schema:
          type: string
          examples: [digits]
        description: The model's name
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/InputSettings'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/InputSettings'}
  /v1/models/{name}/versions/{version}:promote:
    post:
      tags: [models]
      summary: Make a version the default
      operationId: promote_version
      parameters:
      - name: name
        in: path
        required: true
        schema:
          type: string
          examples: [digits]
        description: The model's name
      - name: version
        in: path
        required: true
        schema:
          type: integer
          minimum: 0
          exclusiveMaximum: 9223372036854775808
          examples: [1]
        description: A version of the model
      - name: force
        in: query
        required: false
        schema: {type: boolean, default: false}
        description: Skip the quality gate
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/RoutingResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409':
          description: The model is read-only, or the version failed the quality gate
          content:
            application/json:
              schema: {$ref: '#/components/schemas/GateErrorResponse'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      description: A staged version must pass the quality gate. A version that has served before skips it, which allows a
        rollback.
  /v1/models/{name}/gate:
    put:
      tags: [quality gate]
      summary: Attach a labeled data set and rules, which a new version must pass before it receives traffic
      operationId: set_gate
      parameters:
      - name: name
        in: path
        required: true
        schema:
          type: string
          examples: [digits]
        description: The model's name
      - name: rules
        in: query
        description: Such as 'accuracy >= 0.95', 'accuracy >= serving' or 'loss <= serving + 0.01'. All must pass
        schema:
          type: array
          items: {type: string}
      - name: loss
        in: query
        description: 'The loss. Default: the model''s saved loss'
        schema: {type: string}
      - name: metrics
        in: query
        description: 'Metrics that ignore the sample weights. Default: the model''s saved metrics'
        schema:
          type: array
          items: {type: string}
      - name: weighted_metrics
        in: query
        description: 'Metrics that use the sample weights. Default: the model''s saved weighted metrics'
        schema:
          type: array
          items: {type: string}
      - name: loss_weights
        in: query
        description: 'The factor of each output''s loss: one number, a list, or an object by output name'
        schema: {type: string}
      - name: batch_size
        in: query
        description: 'Rows per batch. Default: the model''s fixed batch size, or 32'
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: steps
        in: query
        description: The maximum number of batches
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: target
        in: query
        description: The column, key or array that holds the targets, by name or by 1-based position
        schema:
          type: array
          items: {type: string}
      - name: columns
        in: query
        description: The CSV columns that are the model's inputs, in order
        schema:
          type: array
          items: {type: string}
      - name: keep
        in: query
        description: 'For predictions: the columns or record fields to copy to the front of each output row'
        schema:
          type: array
          items: {type: string}
      - name: weight
        in: query
        description: The column that holds the sample weights
        schema: {type: string}
      - name: header
        in: query
        description: 'Whether a CSV file has a header. Default: detected from its rows'
        schema: {type: boolean}
      - name: decimal
        in: query
        description: A CSV file's decimal separator, if it is ambiguous
        schema:
          enum: [., ',']
          type: string
      - name: scaling
        in: query
        description: 'The pixel range that the model expects. Default: from the model or its settings'
        schema:
          enum: [0..255, 0..1, -1..1, torch, caffe]
          type: string
      - name: resize
        in: query
        description: How an image is resized to the input shape
        schema:
          enum: [stretch, crop, pad]
          type: string
      - name: interpolation
        in: query
        description: 'The filter that resizes an image. Default: from the model or its settings, or else bilinear'
        schema:
          enum: [bilinear, nearest, bicubic, antialias]
          type: string
      - name: class_order
        in: query
        description: The order of the classes, for image directories that are named by numbers
        schema:
          enum: [alphabetical, numeric]
          type: string
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/SetGateResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '413': {$ref: '#/components/responses/Error413'}
        '507': {$ref: '#/components/responses/Error507'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/GateRequest'}
          text/csv:
            schema: {type: string, format: binary}
          application/x-ndjson:
            schema: {type: string, format: binary}
          application/x-npz:
            schema: {type: string, format: binary}
          application/zip:
            schema: {type: string, format: binary}
          multipart/form-data:
            schema:
              type: object
              required: [data]
              properties:
                data: {type: string, format: binary}
                options: {type: string, description: 'The options, as a JSON object'}
    get:
      tags: [quality gate]
      summary: Get the gate's rules and the row count of its data set
      operationId: get_gate
      parameters:
      - name: name
        in: path
        required: true
        schema:
          type: string
          examples: [digits]
        description: The model's name
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/GateSummary'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
    delete:
      tags: [quality gate]
      summary: Delete the gate and its data set
      operationId: delete_gate
      parameters:
      - name: name
        in: path
        required: true
        schema:
          type: string
          examples: [digits]
        description: The model's name
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/GateSummary'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
  /v1/jobs:
    get:
      tags: [jobs]
      summary: List the most recent jobs
      operationId: list_jobs
      parameters:
      - name: model
        in: query
        required: false
        schema: {type: string}
        description: Return only this model's jobs
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/JobListResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
  /v1/jobs/{id}:
    get:
      tags: [jobs]
      summary: Get a job's state, progress and history
      operationId: get_job
      parameters:
      - name: id
        in: path
        required: true
        schema:
          type: string
          examples: [0667f1c2a3b4c59e1d07a2f4]
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/Job'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
    delete:
      tags: [jobs]
      summary: Stop a job. It creates no version, and retains its history. A finished job is unchanged
      operationId: stop_job
      parameters:
      - name: id
        in: path
        required: true
        schema:
          type: string
          examples: [0667f1c2a3b4c59e1d07a2f4]
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/Job'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
  /v1/models/{name}/labels/{label}:fit:
    post:
      tags: [training]
      summary: Start a job that trains a copy of the model (by label)
      operationId: fit_by_label
      responses:
        '202':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/JobAcceptedResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409': {$ref: '#/components/responses/Error409'}
        '413': {$ref: '#/components/responses/Error413'}
        '429': {$ref: '#/components/responses/Error429'}
        '507': {$ref: '#/components/responses/Error507'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: label
        in: path
        required: true
        schema: {type: string}
        example: stable
        description: A label that names a version
      - name: promote
        in: query
        description: Make the new version the default, if it passes the quality gate
        schema: {default: false, type: boolean}
      - name: save_as
        in: query
        description: Store the new version under this model name. Required for a model served from a PATH
        schema: {type: string}
      - name: loss
        in: query
        description: 'The loss. Default: the model''s saved loss'
        schema: {type: string}
      - name: metrics
        in: query
        description: 'Metrics that ignore the sample weights. Default: the model''s saved metrics'
        schema:
          type: array
          items: {type: string}
      - name: weighted_metrics
        in: query
        description: 'Metrics that use the sample weights. Default: the model''s saved weighted metrics'
        schema:
          type: array
          items: {type: string}
      - name: loss_weights
        in: query
        description: 'The factor of each output''s loss: one number, a list, or an object by output name'
        schema: {type: string}
      - name: optimizer
        in: query
        description: 'The optimizer. Default: the model''s saved optimizer, which resumes from its saved state'
        schema: {type: string}
      - name: class_weight
        in: query
        description: 'Weights by class id or label, such as {"1": 5}'
        schema: {type: string}
      - name: seed
        in: query
        description: The seed for shuffling and dropout
        schema: {default: 0, maximum: 2147483647, minimum: 0, type: integer}
      - name: epochs
        in: query
        description: The number of passes over the data
        schema: {default: 1, maximum: 100000, minimum: 1, type: integer}
      - name: batch_size
        in: query
        description: 'Rows per batch. Default: the model''s fixed batch size, or 32'
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: steps_per_epoch
        in: query
        description: The maximum number of batches per epoch
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: shuffle
        in: query
        description: Shuffle the rows in each epoch
        schema: {default: true, type: boolean}
      - name: validation_split
        in: query
        description: The fraction of the rows, taken from the end, to use as validation data
        schema: {default: 0.0, exclusiveMaximum: 1, minimum: 0, type: number}
      - name: early_stopping
        in: query
        description: The patience in epochs, or an object with the arguments of Keras's EarlyStopping
        schema: {type: string}
      - name: target
        in: query
        description: The column, key or array that holds the targets, by name or by 1-based position
        schema:
          type: array
          items: {type: string}
      - name: columns
        in: query
        description: The CSV columns that are the model's inputs, in order
        schema:
          type: array
          items: {type: string}
      - name: keep
        in: query
        description: 'For predictions: the columns or record fields to copy to the front of each output row'
        schema:
          type: array
          items: {type: string}
      - name: weight
        in: query
        description: The column that holds the sample weights
        schema: {type: string}
      - name: header
        in: query
        description: 'Whether a CSV file has a header. Default: detected from its rows'
        schema: {type: boolean}
      - name: decimal
        in: query
        description: A CSV file's decimal separator, if it is ambiguous
        schema:
          enum: [., ',']
          type: string
      - name: scaling
        in: query
        description: 'The pixel range that the model expects. Default: from the model or its settings'
        schema:
          enum: [0..255, 0..1, -1..1, torch, caffe]
          type: string
      - name: resize
        in: query
        description: How an image is resized to the input shape
        schema:
          enum: [stretch, crop, pad]
          type: string
      - name: interpolation
        in: query
        description: 'The filter that resizes an image. Default: from the model or its settings, or else bilinear'
        schema:
          enum: [bilinear, nearest, bicubic, antialias]
          type: string
      - name: class_order
        in: query
        description: The order of the classes, for image directories that are named by numbers
        schema:
          enum: [alphabetical, numeric]
          type: string
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/FitRequest'}
          text/csv:
            schema: {type: string, format: binary}
          application/x-ndjson:
            schema: {type: string, format: binary}
          application/x-npz:
            schema: {type: string, format: binary}
          application/zip:
            schema: {type: string, format: binary}
          multipart/form-data:
            schema:
              type: object
              required: [data]
              properties:
                data: {type: string, format: binary}
                validation_data: {type: string, format: binary}
                options: {type: string, description: 'The options, as a JSON object'}
      description: The result is a new version, which is staged unless `promote` is set. The source version is not modified.
  /v1/models/{name}/versions/{version}:fit:
    post:
      tags: [training]
      summary: Start a job that trains a copy of the model (by version)
      operationId: fit_by_version
      responses:
        '202':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/JobAcceptedResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409': {$ref: '#/components/responses/Error409'}
        '413': {$ref: '#/components/responses/Error413'}
        '429': {$ref: '#/components/responses/Error429'}
        '507': {$ref: '#/components/responses/Error507'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
      - name: promote
        in: query
        description: Make the new version the default, if it passes the quality gate
        schema: {default: false, type: boolean}
      - name: save_as
        in: query
        description: Store the new version under this model name. Required for a model served from a PATH
        schema: {type: string}
      - name: loss
        in: query
        description: 'The loss. Default: the model''s saved loss'
        schema: {type: string}
      - name: metrics
        in: query
        description: 'Metrics that ignore the sample weights. Default: the model''s saved metrics'
        schema:
          type: array
          items: {type: string}
      - name: weighted_metrics
        in: query
        description: 'Metrics that use the sample weights. Default: the model''s saved weighted metrics'
        schema:
          type: array
          items: {type: string}
      - name: loss_weights
        in: query
        description: 'The factor of each output''s loss: one number, a list, or an object by output name'
        schema: {type: string}
      - name: optimizer
        in: query
        description: 'The optimizer. Default: the model''s saved optimizer, which resumes from its saved state'
        schema: {type: string}
      - name: class_weight
        in: query
        description: 'Weights by class id or label, such as {"1": 5}'
        schema: {type: string}
      - name: seed
        in: query
        description: The seed for shuffling and dropout
        schema: {default: 0, maximum: 2147483647, minimum: 0, type: integer}
      - name: epochs
        in: query
        description: The number of passes over the data
        schema: {default: 1, maximum: 100000, minimum: 1, type: integer}
      - name: batch_size
        in: query
        description: 'Rows per batch. Default: the model''s fixed batch size, or 32'
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: steps_per_epoch
        in: query
        description: The maximum number of batches per epoch
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: shuffle
        in: query
        description: Shuffle the rows in each epoch
        schema: {default: true, type: boolean}
      - name: validation_split
        in: query
        description: The fraction of the rows, taken from the end, to use as validation data
        schema: {default: 0.0, exclusiveMaximum: 1, minimum: 0, type: number}
      - name: early_stopping
        in: query
        description: The patience in epochs, or an object with the arguments of Keras's EarlyStopping
        schema: {type: string}
      - name: target
        in: query
        description: The column, key or array that holds the targets, by name or by 1-based position
        schema:
          type: array
          items: {type: string}
      - name: columns
        in: query
        description: The CSV columns that are the model's inputs, in order
        schema:
          type: array
          items: {type: string}
      - name: keep
        in: query
        description: 'For predictions: the columns or record fields to copy to the front of each output row'
        schema:
          type: array
          items: {type: string}
      - name: weight
        in: query
        description: The column that holds the sample weights
        schema: {type: string}
      - name: header
        in: query
        description: 'Whether a CSV file has a header. Default: detected from its rows'
        schema: {type: boolean}
      - name: decimal
        in: query
        description: A CSV file's decimal separator, if it is ambiguous
        schema:
          enum: [., ',']
          type: string
      - name: scaling
        in: query
        description: 'The pixel range that the model expects. Default: from the model or its settings'
        schema:
          enum: [0..255, 0..1, -1..1, torch, caffe]
          type: string
      - name: resize
        in: query
        description: How an image is resized to the input shape
        schema:
          enum: [stretch, crop, pad]
          type: string
      - name: interpolation
        in: query
        description: 'The filter that resizes an image. Default: from the model or its settings, or else bilinear'
        schema:
          enum: [bilinear, nearest, bicubic, antialias]
          type: string
      - name: class_order
        in: query
        description: The order of the classes, for image directories that are named by numbers
        schema:
          enum: [alphabetical, numeric]
          type: string
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/FitRequest'}
          text/csv:
            schema: {type: string, format: binary}
          application/x-ndjson:
            schema: {type: string, format: binary}
          application/x-npz:
            schema: {type: string, format: binary}
          application/zip:
            schema: {type: string, format: binary}
          multipart/form-data:
            schema:
              type: object
              required: [data]
              properties:
                data: {type: string, format: binary}
                validation_data: {type: string, format: binary}
                options: {type: string, description: 'The options, as a JSON object'}
      description: The result is a new version, which is staged unless `promote` is set. The source version is not modified.
  /v1/models/{name}:fit:
    post:
      tags: [training]
      summary: Start a job that trains a copy of the model
      operationId: fit
      responses:
        '202':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/JobAcceptedResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409': {$ref: '#/components/responses/Error409'}
        '413': {$ref: '#/components/responses/Error413'}
        '429': {$ref: '#/components/responses/Error429'}
        '507': {$ref: '#/components/responses/Error507'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: promote
        in: query
        description: Make the new version the default, if it passes the quality gate
        schema: {default: false, type: boolean}
      - name: save_as
        in: query
        description: Store the new version under this model name. Required for a model served from a PATH
        schema: {type: string}
      - name: loss
        in: query
        description: 'The loss. Default: the model''s saved loss'
        schema: {type: string}
      - name: metrics
        in: query
        description: 'Metrics that ignore the sample weights. Default: the model''s saved metrics'
        schema:
          type: array
          items: {type: string}
      - name: weighted_metrics
        in: query
        description: 'Metrics that use the sample weights. Default: the model''s saved weighted metrics'
        schema:
          type: array
          items: {type: string}
      - name: loss_weights
        in: query
        description: 'The factor of each output''s loss: one number, a list, or an object by output name'
        schema: {type: string}
      - name: optimizer
        in: query
        description: 'The optimizer. Default: the model''s saved optimizer, which resumes from its saved state'
        schema: {type: string}
      - name: class_weight
        in: query
        description: 'Weights by class id or label, such as {"1": 5}'
        schema: {type: string}
      - name: seed
        in: query
        description: The seed for shuffling and dropout
        schema: {default: 0, maximum: 2147483647, minimum: 0, type: integer}
      - name: epochs
        in: query
        description: The number of passes over the data
        schema: {default: 1, maximum: 100000, minimum: 1, type: integer}
      - name: batch_size
        in: query
        description: 'Rows per batch. Default: the model''s fixed batch size, or 32'
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: steps_per_epoch
        in: query
        description: The maximum number of batches per epoch
        schema: {maximum: 2147483647, minimum: 1, type: integer}
      - name: shuffle
        in: query
        description: Shuffle the rows in each epoch
        schema: {default: true, type: boolean}
      - name: validation_split
        in: query
        description: The fraction of the rows, taken from the end, to use as validation data
        schema: {default: 0.0, exclusiveMaximum: 1, minimum: 0, type: number}
      - name: early_stopping
        in: query
        description: The patience in epochs, or an object with the arguments of Keras's EarlyStopping
        schema: {type: string}
      - name: target
        in: query
        description: The column, key or array that holds the targets, by name or by 1-based position
        schema:
          type: array
          items: {type: string}
      - name: columns
        in: query
        description: The CSV columns that are the model's inputs, in order
        schema:
          type: array
          items: {type: string}
      - name: keep
        in: query
        description: 'For predictions: the columns or record fields to copy to the front of each output row'
        schema:
          type: array
          items: {type: string}
      - name: weight
        in: query
        description: The column that holds the sample weights
        schema: {type: string}
      - name: header
        in: query
        description: 'Whether a CSV file has a header. Default: detected from its rows'
        schema: {type: boolean}
      - name: decimal
        in: query
        description: A CSV file's decimal separator, if it is ambiguous
        schema:
          enum: [., ',']
          type: string
      - name: scaling
        in: query
        description: 'The pixel range that the model expects. Default: from the model or its settings'
        schema:
          enum: [0..255, 0..1, -1..1, torch, caffe]
          type: string
      - name: resize
        in: query
        description: How an image is resized to the input shape
        schema:
          enum: [stretch, crop, pad]
          type: string
      - name: interpolation
        in: query
        description: 'The filter that resizes an image. Default: from the model or its settings, or else bilinear'
        schema:
          enum: [bilinear, nearest, bicubic, antialias]
          type: string
      - name: class_order
        in: query
        description: The order of the classes, for image directories that are named by numbers
        schema:
          enum: [alphabetical, numeric]
          type: string
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/FitRequest'}
          text/csv:
            schema: {type: string, format: binary}
          application/x-ndjson:
            schema: {type: string, format: binary}
          application/x-npz:
            schema: {type: string, format: binary}
          application/zip:
            schema: {type: string, format: binary}
          multipart/form-data:
            schema:
              type: object
              required: [data]
              properties:
                data: {type: string, format: binary}
                validation_data: {type: string, format: binary}
                options: {type: string, description: 'The options, as a JSON object'}
      description: The result is a new version, which is staged unless `promote` is set. The source version is not modified.
  /v1/models/{name}/labels/{label}:train_on_batch:
    post:
      tags: [training]
      summary: Run one optimizer step on a copy of the model (by label)
      operationId: train_on_batch_by_label
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/TrainOnBatchResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409':
          description: The model is read-only, or the version failed the quality gate
          content:
            application/json:
              schema: {$ref: '#/components/schemas/GateErrorResponse'}
        '413': {$ref: '#/components/responses/Error413'}
        '507': {$ref: '#/components/responses/Error507'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/TrainOnBatchRequest'}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: label
        in: path
        required: true
        schema: {type: string}
        example: stable
        description: A label that names a version
      description: 'The result is a new version that holds the optimizer state: send the next batch to that version''s URL.'
  /v1/models/{name}/versions/{version}:train_on_batch:
    post:
      tags: [training]
      summary: Run one optimizer step on a copy of the model (by version)
      operationId: train_on_batch_by_version
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/TrainOnBatchResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409':
          description: The model is read-only, or the version failed the quality gate
          content:
            application/json:
              schema: {$ref: '#/components/schemas/GateErrorResponse'}
        '413': {$ref: '#/components/responses/Error413'}
        '507': {$ref: '#/components/responses/Error507'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/TrainOnBatchRequest'}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
      description: 'The result is a new version that holds the optimizer state: send the next batch to that version''s URL.'
  /v1/models/{name}:train_on_batch:
    post:
      tags: [training]
      summary: Run one optimizer step on a copy of the model
      operationId: train_on_batch
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/TrainOnBatchResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409':
          description: The model is read-only, or the version failed the quality gate
          content:
            application/json:
              schema: {$ref: '#/components/schemas/GateErrorResponse'}
        '413': {$ref: '#/components/responses/Error413'}
        '507': {$ref: '#/components/responses/Error507'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/TrainOnBatchRequest'}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      description: 'The result is a new version that holds the optimizer state: send the next batch to that version''s URL.'
  /v1/models/{name}/labels/{label}:edit:
    post:
      tags: [editing]
      summary: Add, pop, cut or freeze layers. The result is a new version, staged unless `promote` is set (by label)
      operationId: edit_by_label
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/NewVersionResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409':
          description: The model is read-only, or the version failed the quality gate
          content:
            application/json:
              schema: {$ref: '#/components/schemas/GateErrorResponse'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/EditRequest'}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: label
        in: path
        required: true
        schema: {type: string}
        example: stable
        description: A label that names a version
  /v1/models/{name}/versions/{version}:edit:
    post:
      tags: [editing]
      summary: Add, pop, cut or freeze layers. The result is a new version, staged unless `promote` is set (by version)
      operationId: edit_by_version
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/NewVersionResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409':
          description: The model is read-only, or the version failed the quality gate
          content:
            application/json:
              schema: {$ref: '#/components/schemas/GateErrorResponse'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/EditRequest'}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
  /v1/models/{name}:edit:
    post:
      tags: [editing]
      summary: Add, pop, cut or freeze layers. The result is a new version, staged unless `promote` is set
      operationId: edit
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/NewVersionResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409':
          description: The model is read-only, or the version failed the quality gate
          content:
            application/json:
              schema: {$ref: '#/components/schemas/GateErrorResponse'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/EditRequest'}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
  /v1/models/{name}/labels/{label}:set_weights:
    post:
      tags: [editing]
      summary: Replace weights. The result is a new version, staged unless `promote` is set (by label)
      operationId: set_weights_by_label
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/NewVersionResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409':
          description: The model is read-only, or the version failed the quality gate
          content:
            application/json:
              schema: {$ref: '#/components/schemas/GateErrorResponse'}
        '413': {$ref: '#/components/responses/Error413'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: label
        in: path
        required: true
        schema: {type: string}
        example: stable
        description: A label that names a version
      - name: promote
        in: query
        description: Make the new version the default, if it passes the quality gate
        schema: {default: false, type: boolean}
      - name: save_as
        in: query
        description: Store the new version under this model name. Required for a model served from a PATH
        schema: {type: string}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/SetWeightsRequest'}
          application/x-npz:
            schema: {type: string, format: binary}
      description: The body may be an .npz file with arrays by name, as GET weights returns; the options then go in the query.
  /v1/models/{name}/versions/{version}:set_weights:
    post:
      tags: [editing]
      summary: Replace weights. The result is a new version, staged unless `promote` is set (by version)
      operationId: set_weights_by_version
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/NewVersionResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409':
          description: The model is read-only, or the version failed the quality gate
          content:
            application/json:
              schema: {$ref: '#/components/schemas/GateErrorResponse'}
        '413': {$ref: '#/components/responses/Error413'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
      - name: promote
        in: query
        description: Make the new version the default, if it passes the quality gate
        schema: {default: false, type: boolean}
      - name: save_as
        in: query
        description: Store the new version under this model name. Required for a model served from a PATH
        schema: {type: string}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/SetWeightsRequest'}
          application/x-npz:
            schema: {type: string, format: binary}
      description: The body may be an .npz file with arrays by name, as GET weights returns; the options then go in the query.
  /v1/models/{name}:set_weights:
    post:
      tags: [editing]
      summary: Replace weights. The result is a new version, staged unless `promote` is set
      operationId: set_weights
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/NewVersionResponse'}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        '409':
          description: The model is read-only, or the version failed the quality gate
          content:
            application/json:
              schema: {$ref: '#/components/schemas/GateErrorResponse'}
        '413': {$ref: '#/components/responses/Error413'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: promote
        in: query
        description: Make the new version the default, if it passes the quality gate
        schema: {default: false, type: boolean}
      - name: save_as
        in: query
        description: Store the new version under this model name. Required for a model served from a PATH
        schema: {type: string}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/SetWeightsRequest'}
          application/x-npz:
            schema: {type: string, format: binary}
      description: The body may be an .npz file with arrays by name, as GET weights returns; the options then go in the query.
  /v1/models/{name}/labels/{label}/weights:
    get:
      tags: [editing]
      summary: Get a model's weights, in the order of Keras's get_weights (by label)
      operationId: get_weights_by_label
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: label
        in: path
        required: true
        schema: {type: string}
        example: stable
        description: A label that names a version
      - name: format
        in: query
        required: false
        schema:
          enum: [json, npz]
          type: string
        description: 'Default: from Accept, or json'
      - name: prefix
        in: query
        required: false
        schema:
          type: string
          examples: [dense/]
          default: ''
        description: Return only weights with this name prefix
      - name: values
        in: query
        required: false
        schema: {type: boolean, default: true}
        description: If false, return only names and shapes
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/WeightsResponse'}
            application/x-npz:
              schema: {type: string, format: binary}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
  /v1/models/{name}/versions/{version}/weights:
    get:
      tags: [editing]
      summary: Get a model's weights, in the order of Keras's get_weights (by version)
      operationId: get_weights_by_version
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
      - name: format
        in: query
        required: false
        schema:
          enum: [json, npz]
          type: string
        description: 'Default: from Accept, or json'
      - name: prefix
        in: query
        required: false
        schema:
          type: string
          examples: [dense/]
          default: ''
        description: Return only weights with this name prefix
      - name: values
        in: query
        required: false
        schema: {type: boolean, default: true}
        description: If false, return only names and shapes
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/WeightsResponse'}
            application/x-npz:
              schema: {type: string, format: binary}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
  /v1/models/{name}/weights:
    get:
      tags: [editing]
      summary: Get a model's weights, in the order of Keras's get_weights
      operationId: get_weights
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: format
        in: query
        required: false
        schema:
          enum: [json, npz]
          type: string
        description: 'Default: from Accept, or json'
      - name: prefix
        in: query
        required: false
        schema:
          type: string
          examples: [dense/]
          default: ''
        description: Return only weights with this name prefix
      - name: values
        in: query
        required: false
        schema: {type: boolean, default: true}
        description: If false, return only names and shapes
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/WeightsResponse'}
            application/x-npz:
              schema: {type: string, format: binary}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
  /v1/models/{name}/labels/{label}/summary:
    get:
      tags: [models]
      summary: 'Describe a model: its inputs, outputs, layers and parameter counts (by label)'
      operationId: get_summary_by_label
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: label
        in: path
        required: true
        schema: {type: string}
        example: stable
        description: A label that names a version
      - name: format
        in: query
        required: false
        schema:
          enum: [json, text]
          type: string
        description: 'text returns Keras''s summary table. Default: json, unless Accept excludes it'
      - name: line_length
        in: query
        required: false
        schema: {type: integer, maximum: 1000, minimum: 1}
        description: The table's width
      - name: positions
        in: query
        required: false
        schema:
          type: array
          items: {type: string}
        description: Where each column ends, as fractions of the width or in characters
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/SummaryResponse'}
            text/plain:
              schema: {type: string}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
  /v1/models/{name}/versions/{version}/summary:
    get:
      tags: [models]
      summary: 'Describe a model: its inputs, outputs, layers and parameter counts (by version)'
      operationId: get_summary_by_version
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
      - name: format
        in: query
        required: false
        schema:
          enum: [json, text]
          type: string
        description: 'text returns Keras''s summary table. Default: json, unless Accept excludes it'
      - name: line_length
        in: query
        required: false
        schema: {type: integer, maximum: 1000, minimum: 1}
        description: The table's width
      - name: positions
        in: query
        required: false
        schema:
          type: array
          items: {type: string}
        description: Where each column ends, as fractions of the width or in characters
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/SummaryResponse'}
            text/plain:
              schema: {type: string}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
  /v1/models/{name}/summary:
    get:
      tags: [models]
      summary: 'Describe a model: its inputs, outputs, layers and parameter counts'
      operationId: get_summary
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: format
        in: query
        required: false
        schema:
          enum: [json, text]
          type: string
        description: 'text returns Keras''s summary table. Default: json, unless Accept excludes it'
      - name: line_length
        in: query
        required: false
        schema: {type: integer, maximum: 1000, minimum: 1}
        description: The table's width
      - name: positions
        in: query
        required: false
        schema:
          type: array
          items: {type: string}
        description: Where each column ends, as fractions of the width or in characters
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {$ref: '#/components/schemas/SummaryResponse'}
            text/plain:
              schema: {type: string}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
  /v1/models/{name}/labels/{label}/config:
    get:
      tags: [models]
      summary: Get a model's configuration, as Keras's get_config returns it (by label)
      operationId: get_config_by_label
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {type: object, additionalProperties: true, title: Response Get Config By Label}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: label
        in: path
        required: true
        schema: {type: string}
        example: stable
        description: A label that names a version
  /v1/models/{name}/versions/{version}/config:
    get:
      tags: [models]
      summary: Get a model's configuration, as Keras's get_config returns it (by version)
      operationId: get_config_by_version
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {type: object, additionalProperties: true, title: Response Get Config By Version}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
  /v1/models/{name}/config:
    get:
      tags: [models]
      summary: Get a model's configuration, as Keras's get_config returns it
      operationId: get_config
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {type: object, additionalProperties: true, title: Response Get Config}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
  /v1/models/{name}/labels/{label}/model.keras:
    get:
      tags: [export]
      summary: Download a model as a .keras file (by label)
      operationId: export_keras_by_label
      responses:
        '200':
          description: Successful Response
          content:
            application/octet-stream:
              schema: {type: string, format: binary}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: label
        in: path
        required: true
        schema: {type: string}
        example: stable
        description: A label that names a version
  /v1/models/{name}/versions/{version}/model.keras:
    get:
      tags: [export]
      summary: Download a model as a .keras file (by version)
      operationId: export_keras_by_version
      responses:
        '200':
          description: Successful Response
          content:
            application/octet-stream:
              schema: {type: string, format: binary}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
  /v1/models/{name}/model.keras:
    get:
      tags: [export]
      summary: Download a model as a .keras file
      operationId: export_keras
      responses:
        '200':
          description: Successful Response
          content:
            application/octet-stream:
              schema: {type: string, format: binary}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
  /v1/models/{name}/labels/{label}/model.json:
    get:
      tags: [export]
      summary: 'Download a model in the tfjs Layers format: this is the URL for tf.loadLayersModel (by label)'
      operationId: export_tfjs_by_label
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {type: object, additionalProperties: true, title: Response Export Tfjs By Label}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: label
        in: path
        required: true
        schema: {type: string}
        example: stable
        description: A label that names a version
  /v1/models/{name}/versions/{version}/model.json:
    get:
      tags: [export]
      summary: 'Download a model in the tfjs Layers format: this is the URL for tf.loadLayersModel (by version)'
      operationId: export_tfjs_by_version
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {type: object, additionalProperties: true, title: Response Export Tfjs By Version}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
  /v1/models/{name}/model.json:
    get:
      tags: [export]
      summary: 'Download a model in the tfjs Layers format: this is the URL for tf.loadLayersModel'
      operationId: export_tfjs
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema: {type: object, additionalProperties: true, title: Response Export Tfjs}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
      parameters:
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
  /v1/models/{name}/labels/{label}/{shard}.bin:
    get:
      tags: [export]
      summary: Download a weights shard that model.json lists (by label)
      operationId: export_tfjs_shard_by_label
      parameters:
      - name: shard
        in: path
        required: true
        schema:
          type: string
          examples: [v1-group1-shard1of1]
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: label
        in: path
        required: true
        schema: {type: string}
        example: stable
        description: A label that names a version
      responses:
        '200':
          description: Successful Response
          content:
            application/octet-stream:
              schema: {type: string, format: binary}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
  /v1/models/{name}/versions/{version}/{shard}.bin:
    get:
      tags: [export]
      summary: Download a weights shard that model.json lists (by version)
      operationId: export_tfjs_shard_by_version
      parameters:
      - name: shard
        in: path
        required: true
        schema:
          type: string
          examples: [v1-group1-shard1of1]
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      - name: version
        in: path
        required: true
        schema: {type: integer, minimum: 0}
        example: 1
        description: A version of the model
      responses:
        '200':
          description: Successful Response
          content:
            application/octet-stream:
              schema: {type: string, format: binary}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
  /v1/models/{name}/{shard}.bin:
    get:
      tags: [export]
      summary: Download a weights shard that model.json lists
      operationId: export_tfjs_shard
      parameters:
      - name: shard
        in: path
        required: true
        schema:
          type: string
          examples: [v1-group1-shard1of1]
      - name: name
        in: path
        required: true
        schema: {type: string}
        example: digits
        description: The model's name
      responses:
        '200':
          description: Successful Response
          content:
            application/octet-stream:
              schema: {type: string, format: binary}
        '400': {$ref: '#/components/responses/Error400'}
        '401': {$ref: '#/components/responses/Error401'}
        '403': {$ref: '#/components/responses/Error403'}
        '404': {$ref: '#/components/responses/Error404'}
        '406': {$ref: '#/components/responses/Error406'}
        default: {$ref: '#/components/responses/Error'}
      security:
      - bearer: []
      - {}
components:
  schemas:
    ClassMetrics:
      properties:
        label:
          anyOf:
          - {type: string}
          - {type: integer}
        precision: {type: number}
        recall: {type: number}
        f1: {type: number}
        support: {type: number}
      type: object
      required: [label, precision, recall, f1, support]
      title: ClassMetrics
    ConfusionReport:
      properties:
        labels:
          items:
            anyOf:
            - {type: string}
            - {type: integer}
          type: array
        matrix:
          items:
            items: {type: number}
            type: array
          type: array
          description: One row per true class, and one column per predicted class
        classes:
          items: {$ref: '#/components/schemas/ClassMetrics'}
          type: array
        nan_count: {type: integer, description: 'The predictions that are NaN, and so are in no column. Omitted if 0'}
      type: object
      required: [labels, matrix, classes]
      title: ConfusionReport
    DeleteResponse:
      properties:
        name: {type: string}
        deleted:
          items: {type: integer}
          type: array
          description: The versions that were deleted
        default:
          anyOf:
          - {type: integer}
          - {type: 'null'}
          description: The default version after the deletion. Null if there is none
        previous_default:
          anyOf:
          - {type: integer}
          - {type: 'null'}
          description: The default version before the deletion
        traffic_moved: {type: boolean, description: Whether another version became the default}
      type: object
      required: [name, deleted, default, previous_default, traffic_moved]
      title: DeleteResponse
    EditOperation:
      additionalProperties: false
      properties:
        op:
          enum: [add, pop, cut, freeze, unfreeze]
          type: string
        layer:
          anyOf:
          - {additionalProperties: true, type: object}
          - {type: 'null'}
          description: 'For add: {"class_name", "config"}'
        at:
          anyOf:
          - {type: string}
          - {type: 'null'}
          description: 'For cut: the layer that becomes the model''s last layer'
        layers:
          anyOf:
          - items: {type: string}
            type: array
          - {type: 'null'}
          description: 'For freeze and unfreeze: layer names; all layers by default'
      required: [op]
      title: EditOperation
      type: object
    EditRequest:
      additionalProperties: false
      properties:
        promote: {description: 'Make the new version the default, if it passes the quality gate', type: boolean}
        save_as:
          anyOf:
          - {type: string}
          - {type: 'null'}
          description: Store the new version under this model name. Required for a model served from a PATH
        seed: {description: The seed that initializes the weights of added layers, exclusiveMaximum: 2147483648, minimum: 0,
          type: integer}
        edits:
          description: Applied in order, and atomically
          examples:
          - - {op: pop}
            - layer:
                class_name: Dense
                config: {units: 2}
              op: add
          items: {$ref: '#/components/schemas/EditOperation'}
          maxItems: 100
          minItems: 1
          type: array
      required: [edits]
      title: EditRequest
      type: object
    ErrorResponse:
      properties:
        error:
          type: string
          examples: ['input "image": expected [batch, 8, 8], got [8, 8]; wrap one example in a list']
      type: object
      required: [error]
      title: ErrorResponse
    EvaluateRequest:
      additionalProperties: false
      examples:
      - inputs:
        - - [0, 0, 255, 255, 255, 255, 255, 0]
          - [0, 0, 0, 0, 0, 0, 255, 0]
          - [0, 0, 0, 0, 0, 255, 255, 0]
          - [0, 0, 255, 255, 255, 255, 255, 0]
          - [0, 0, 0, 0, 255, 0, 0, 0]
          - [0, 0, 0, 255, 255, 0, 0, 0]
          - [0, 0, 0, 255, 0, 0, 0, 0]
          - [0, 0, 0, 255, 0, 0, 0, 0]
        targets: [7]
      properties:
        inputs:
          anyOf:
          - items: {}
            type: array
          - {additionalProperties: true, type: object}
          description: 'A tensor as nested lists, batch axis first, or {name: tensor}'
        targets:
          anyOf:
          - items: {}
            type: array
          - {additionalProperties: true, type: object}
          description: 'A tensor as nested lists, batch axis first, or {name: tensor}'
        sample_weight:
          anyOf:
          - anyOf:
            - items: {}
              type: array
            - {additionalProperties: true, type: object}
            description: 'A tensor as nested lists, batch axis first, or {name: tensor}'
          - {type: 'null'}
        loss:
          anyOf:
          - {type: string}
          - {additionalProperties: true, type: object}
          - items: {}
            type: array
          - {type: 'null'}
          description: 'The loss. Default: the model''s saved loss'
        metrics:
          anyOf:
          - {type: string}
          - {additionalProperties: true, type: object}
          - items: {}
            type: array
          - {type: 'null'}
          description: 'Metrics that ignore the sample weights. Default: the model''s saved metrics'
        weighted_metrics:
          anyOf:
          - {type: string}
          - {additionalProperties: true, type: object}
          - items: {}
            type: array
          - {type: 'null'}
          description: 'Metrics that use the sample weights. Default: the model''s saved weighted metrics'
        loss_weights:
          anyOf:
          - {type: number}
          - items: {type: number}
            type: array
          - additionalProperties: {type: number}
            type: object
          - {type: 'null'}
          description: 'The factor of each output''s loss: one number, a list, or an object by output name'
        batch_size:
          anyOf:
          - {maximum: 2147483647, minimum: 1, type: integer}
          - {type: 'null'}
          description: 'Rows per batch. Default: the model''s fixed batch size, or 32'
        steps:
          anyOf:
          - {maximum: 2147483647, minimum: 1, type: integer}
          - {type: 'null'}
          description: The maximum number of batches
        confusion_matrix: {description: Add the confusion matrix and per-class metrics, type: boolean}
      required: [inputs, targets]
      title: EvaluateRequest
      type: object
    EvaluateResponse:
      properties:
        results:
          additionalProperties:
            anyOf:
            - {type: number}
            - items: {}
              type: array
          type: object
          examples:
          - {accuracy: 0.98, loss: 0.08}
        samples: {type: integer}
        confusion:
          anyOf:
          - additionalProperties: {$ref: '#/components/schemas/ConfusionReport'}
            type: object
          - {type: 'null'}
          description: By output name, if confusion_matrix is set
      type: object
      required: [results, samples]
      title: EvaluateResponse
    FitRequest:
      additionalProperties: false
      examples:
      - epochs: 3
        inputs:
        - - [0, 0, 255, 255, 255, 255, 255, 0]
          - [0, 0, 0, 0, 0, 0, 255, 0]
          - [0, 0, 0, 0, 0, 255, 255, 0]
          - [0, 0, 255, 255, 255, 255, 255, 0]
          - [0, 0, 0, 0, 255, 0, 0, 0]
          - [0, 0, 0, 255, 255, 0, 0, 0]
          - [0, 0, 0, 255, 0, 0, 0, 0]
          - [0, 0, 0, 255, 0, 0, 0, 0]
        targets: [7]
      properties:
        inputs:
          anyOf:
          - items: {}
            type: array
          - {additionalProperties: true, type: object}
          description: 'A tensor as nested lists, batch axis first, or {name: tensor}'
        targets:
          anyOf:
          - items: {}
            type: array
          - {additionalProperties: true, type: object}
          description: 'A tensor as nested lists, batch axis first, or {name: tensor}'
        sample_weight:
          anyOf:
          - anyOf:
            - items: {}
              type: array
            - {additionalProperties: true, type: object}
            description: 'A tensor as nested lists, batch axis first, or {name: tensor}'
          - {type: 'null'}
        promote: {description: 'Make the new version the default, if it passes the quality gate', type: boolean}
        save_as:
          anyOf:
          - {type: string}
          - {type: 'null'}
          description: Store the new version under this model name. Required for a model served from a PATH
        loss:
          anyOf:
          - {type: string}
          - {additionalProperties: true, type: object}
          - items: {}
            type: array
          - {type: 'null'}
          description: 'The loss. Default: the model''s saved loss'
        metrics:
          anyOf:
          - {type: string}
          - {additionalProperties: true, type: object}
          - items: {}
            type: array
          - {type: 'null'}
          description: 'Metrics that ignore the sample weights. Default: the model''s saved metrics'
        weighted_metrics:
          anyOf:
          - {type: string}
          - {additionalProperties: true, type: object}
          - items: {}
            type: array
          - {type: 'null'}
          description: 'Metrics that use the sample weights. Default: the model''s saved weighted metrics'
        loss_weights:
          anyOf:
          - {type: number}
          - items: {type: number}
            type: array
          - additionalProperties: {type: number}
            type: object
          - {type: 'null'}
          description: 'The factor of each output''s loss: one number, a list, or an object by output name'
        optimizer:
          anyOf:
          - {type: string}
          - {additionalProperties: true, type: object}
          - {type: 'null'}
          description: 'The optimizer. Default: the model''s saved optimizer, which resumes from its saved state'
        class_weight:
          anyOf:
          - additionalProperties: {type: number}
            type: object
          - {type: 'null'}
          description: 'Weights by class id or label, such as {"1": 5}'
        seed: {description: The seed for shuffling and dropout, maximum: 2147483647, minimum: 0, type: integer}
        epochs: {default: 1, description: The number of passes over the data, maximum: 100000, minimum: 1, type: integer}
        batch_size:
          anyOf:
          - {maximum: 2147483647, minimum: 1, type: integer}
          - {type: 'null'}
          description: 'Rows per batch. Default: the model''s fixed batch size, or 32'
        steps_per_epoch:
          anyOf:
          - {maximum: 2147483647, minimum: 1, type: integer}
          - {type: 'null'}
          description: The maximum number of batches per epoch
        shuffle: {default: true, description: Shuffle the rows in each epoch, type: boolean}
        validation_split: {description: 'The fraction of the rows, taken from the end, to use as validation data', exclusiveMaximum: 1,
          minimum: 0, type: number}
        early_stopping:
          anyOf:
          - {type: integer}
          - {additionalProperties: true, type: object}
          - {type: 'null'}
          description: The patience in epochs, or an object with the arguments of Keras's EarlyStopping
        validation_data:
          anyOf:
          - {$ref: '#/components/schemas/LabeledTensors'}
          - {type: 'null'}
      required: [inputs, targets]
      title: FitRequest
      type: object
    GateErrorResponse:
      properties:
        error:
          type: string
          examples: ['input "image": expected [batch, 8, 8], got [8, 8]; wrap one example in a list']
        gate:
          anyOf:
          - {$ref: '#/components/schemas/GateReport'}
          - {type: 'null'}
          description: Present if the quality gate rejected the version
      type: object
      required: [error]
      title: GateErrorResponse
    GateReport:
      properties:
        passed: {type: boolean}
        failures:
          items: {type: string}
          type: array
        candidate: {$ref: '#/components/schemas/MetricResults'}
        serving:
          anyOf:
          - {$ref: '#/components/schemas/MetricResults'}
          - {type: 'null'}
      additionalProperties: true
      type: object
      required: [passed, failures, candidate, serving]
      title: GateReport
      description: The quality gate's results for a candidate version and for the version that was serving.
    GateRequest:
      additionalProperties: false
      examples:
      - inputs:
        - - [0, 0, 255, 255, 255, 255, 255, 0]
          - [0, 0, 0, 0, 0, 0, 255, 0]
          - [0, 0, 0, 0, 0, 255, 255, 0]
          - [0, 0, 255, 255, 255, 255, 255, 0]
          - [0, 0, 0, 0, 255, 0, 0, 0]
          - [0, 0, 0, 255, 255, 0, 0, 0]
          - [0, 0, 0, 255, 0, 0, 0, 0]
          - [0, 0, 0, 255, 0, 0, 0, 0]
        rules: [accuracy >= 0.95]
        targets: [7]
      properties:
        inputs:
          anyOf:
          - items: {}
            type: array
          - {additionalProperties: true, type: object}
          description: 'A tensor as nested lists, batch axis first, or {name: tensor}'
        targets:
          anyOf:
          - items: {}
            type: array
          - {additionalProperties: true, type: object}
          description: 'A tensor as nested lists, batch axis first, or {name: tensor}'
        sample_weight:
          anyOf:
          - anyOf:
            - items: {}
              type: array
            - {additionalProperties: true, type: object}
            description: 'A tensor as nested lists, batch axis first, or {name: tensor}'
          - {type: 'null'}
        rules:
          description: Such as 'accuracy >= 0.95', 'accuracy >= serving' or 'loss <= serving + 0.01'. All must pass
          items: {type: string}
          maxItems: 100
          minItems: 1
          type: array
        loss:
          anyOf:
          - {type: string}
          - {additionalProperties: true, type: object}
          - items: {}
            type: array
          - {type: 'null'}
          description: 'The loss. Default: the model''s saved loss'
        metrics:
          anyOf:
          - {type: string}
          - {additionalProperties: true, type: object}
          - items: {}
            type: array
          - {type: 'null'}
          description: 'Metrics that ignore the sample weights. Default: the model''s saved metrics'
        weighted_metrics:
          anyOf:
          - {type: string}
          - {additionalProperties: true, type: object}
          - items: {}
            type: array
          - {type: 'null'}
          description: 'Metrics that use the sample weights. Default: the model''s saved weighted metrics'
        loss_weights:
          anyOf:
          - {type: number}
          - items: {type: number}
            type: array
          - additionalProperties: {type: number}
            type: object
          - {type: 'null'}
          description: 'The factor of each output''s loss: one number, a list, or an object by output name'
        batch_size:
          anyOf:
          - {maximum: 2147483647, minimum: 1, type: integer}
          - {type: 'null'}
          description: 'Rows per batch. Default: the model''s fixed batch size, or 32'
        steps:
          anyOf:
          - {maximum: 2147483647, minimum: 1, type: integer}
          - {type: 'null'}
          description: The maximum number of batches
      required: [inputs, targets, rules]
      title: GateRequest
      type: object
    GateSummary:
      properties:
        rules:
          items: {type: string}
          type: array
          examples:
          - [accuracy >= 0.95]
        samples: {type: integer}
      type: object
      required: [rules, samples]
      title: GateSummary
    InferRequest:
      examples:
      - inputs:
        - data:
          - - [0, 0, 255, 255, 255, 255, 255, 0]
            - [0, 0, 0, 0, 0, 0, 255, 0]
            - [0, 0, 0, 0, 0, 255, 255, 0]
            - [0, 0, 255, 255, 255, 255, 255, 0]
            - [0, 0, 0, 0, 255, 0, 0, 0]
            - [0, 0, 0, 255, 255, 0, 0, 0]
            - [0, 0, 0, 255, 0, 0, 0, 0]
            - [0, 0, 0, 255, 0, 0, 0, 0]
          datatype: FP32
          name: image
          shape: [1, 8, 8]
      properties:
        id:
          anyOf:
          - {type: string}
          - {type: 'null'}
        parameters:
          anyOf:
          - additionalProperties:
              anyOf:
              - {type: boolean}
              - {type: integer}
              - {type: number}
              - {type: string}
            type: object
          - {type: 'null'}
          description: binary_data_output, timeout (microseconds)
        inputs:
          items: {$ref: '#/components/schemas/InferTensor'}
          type: array
        outputs:
          anyOf:
          - items: {$ref: '#/components/schemas/RequestedOutput'}
            type: array
          - {type: 'null'}
      required: [inputs]
      title: InferRequest
      type: object
    InferResponse:
      properties:
        model_name: {type: string}
        model_version: {type: string}
        id:
          anyOf:
          - {type: string}
          - {type: 'null'}
        outputs:
          items: {$ref: '#/components/schemas/InferTensor'}
          type: array
      type: object
      required: [model_name, model_version, outputs]
      title: InferResponse
    InferTensor:
      properties:
        name: {type: string}
        datatype:
          examples: [FP32]
          type: string
        shape:
          items: {type: integer}
          type: array
        data:
          anyOf:
          - items: {}
            type: array
          - {type: 'null'}
          description: Row-major, flat or nested. Absent if the tensor is binary
        parameters:
          anyOf:
          - additionalProperties:
              anyOf:
              - {type: boolean}
              - {type: integer}
              - {type: number}
              - {type: string}
            type: object
          - {type: 'null'}
          description: binary_data_size
      required: [name, datatype, shape]
      title: InferTensor
      type: object
    InputSettings:
      additionalProperties: false
      description: Settings that a model's files may omit. They apply to all of its versions.
      properties:
        pixel_scaling:
          anyOf:
          - {type: string}
          - {type: 'null'}
          enum: [0..255, 0..1, -1..1, torch, caffe, null]
          examples: [0..1]
        class_labels:
          anyOf:
          - items: {maxLength: 1000, type: string}
            maxItems: 100000
            minItems: 1
            type: array
          - {type: 'null'}
        feature_names:
          anyOf:
          - items: {maxLength: 1000, type: string}
            maxItems: 100000
            minItems: 1
            type: array
          - {type: 'null'}
          description: The columns or record fields of the inputs, in order
        interpolation:
          anyOf:
          - {type: string}
          - {type: 'null'}
          description: The filter that resizes images
          enum: [bilinear, nearest, bicubic, antialias, null]
        exposed_outputs:
          anyOf:
          - items: {maxLength: 1000, type: string}
            maxItems: 1000
            type: array
          - {type: 'null'}
          description: The layers whose outputs a request may select without the management key
      title: InputSettings
      type: object
    Job:
      properties:
        id: {type: string}
        kind:
          type: string
          enum: [fit, load]
        model: {type: string}
        state:
          type: string
          enum: [running, succeeded, failed, stopped]
          default: running
        created: {type: string, format: date-time}
        progress: {$ref: '#/components/schemas/JobProgress'}
        history:
          additionalProperties:
            items:
              anyOf:
              - {type: number}
              - items: {type: number}
                type: array
            type: array
          type: object
          description: Each metric's value per epoch
        version:
          anyOf:
          - {type: integer}
          - {type: 'null'}
          description: The version that the job created
        promoted: {type: boolean}
        signature_changes:
          items: {type: string}
          type: array
          description: How the version differs from the previous default
        gate:
          anyOf:
          - {$ref: '#/components/schemas/GateReport'}
          - {type: 'null'}
        error:
          anyOf:
          - {type: string}
          - {type: 'null'}
          description: The reason that the job failed or stopped
      additionalProperties: true
      type: object
      required: [id, kind, model]
      title: Job
      description: A fit or a load that runs in the background.
    JobAcceptedResponse:
      properties:
        job:
          type: string
          description: The job's id; poll /v1/jobs/{job}
          examples: [0667f1c2a3b4c59e1d07a2f4]
      type: object
      required: [job]
      title: JobAcceptedResponse
    JobListResponse:
      properties:
        jobs:
          items: {$ref: '#/components/schemas/Job'}
          type: array
          description: The 100 most recent jobs, newest first
      type: object
      required: [jobs]
      title: JobListResponse
    JobProgress:
      properties:
        epoch:
          anyOf:
          - {type: integer}
          - {type: 'null'}
          description: The current epoch, from 1
        epochs:
          anyOf:
          - {type: integer}
          - {type: 'null'}
        batch:
          anyOf:
          - {type: integer}
          - {type: 'null'}
          description: Batches completed in the current epoch
        batches:
          anyOf:
          - {type: integer}
          - {type: 'null'}
        bytes:
          anyOf:
          - {type: integer}
          - {type: 'null'}
          description: Bytes downloaded
        total_bytes:
          anyOf:
          - {type: integer}
          - {type: 'null'}
      additionalProperties: true
      type: object
      title: JobProgress
    LabelRequest:
      additionalProperties: false
      properties:
        version:
          examples: [1]
          type: integer
        force: {description: Skip the quality gate, type: boolean}
      required: [version]
      title: LabelRequest
      type: object
    LabeledTensors:
      description: The fields of a JSON body that hold tensors.
      properties:
        inputs:
          anyOf:
          - items: {}
            type: array
          - {additionalProperties: true, type: object}
          description: 'A tensor as nested lists, batch axis first, or {name: tensor}'
        targets:
          anyOf:
          - items: {}
            type: array
          - {additionalProperties: true, type: object}
          description: 'A tensor as nested lists, batch axis first, or {name: tensor}'
        sample_weight:
          anyOf:
          - anyOf:
            - items: {}
              type: array
            - {additionalProperties: true, type: object}
            description: 'A tensor as nested lists, batch axis first, or {name: tensor}'
          - {type: 'null'}
      required: [inputs, targets]
      title: LabeledTensors
      type: object
    LabelsResponse:
      properties:
        name: {type: string}
        labels:
          additionalProperties: {type: integer}
          type: object
      type: object
      required: [name, labels]
      title: LabelsResponse
    LivenessResponse:
      properties:
        live: {type: boolean}
      type: object
      required: [live]
      title: LivenessResponse
    LoadRequest:
      description: Either a source, or a topology with inline weights.
      examples:
      - {source: 'https://models.example/digits/model.json'}
      properties:
        source:
          anyOf:
          - {type: string}
          - {type: 'null'}
          description: A path under an allowed root, or a URL on an allowed host
        path_prefix:
          anyOf:
          - {type: string}
          - {type: 'null'}
          description: The base URL of the shards, if it is not that of model.json
        modelTopology:
          anyOf:
          - {additionalProperties: true, type: object}
          - {type: 'null'}
          description: A tfjs or Keras model's configuration
        weightSpecs:
          anyOf:
          - items: {additionalProperties: true, type: object}
            type: array
          - {type: 'null'}
          description: Each weight's name, shape and dtype
        weightData:
          anyOf:
          - {type: string}
          - {type: 'null'}
          description: The weights' bytes in the order of weightSpecs, as base64
        trainingConfig:
          anyOf:
          - {additionalProperties: true, type: object}
          - {type: 'null'}
      title: LoadRequest
      type: object
    LoadResponse:
      properties:
        name:
          type: string
          examples: [digits]
        version:
          type: integer
          examples: [2]
        default: {type: boolean, description: 'Whether this is the default version. If not, it is served at its own URL'}
        gate:
          anyOf:
          - {$ref: '#/components/schemas/GateReport'}
          - {type: 'null'}
          description: Null unless the model has a quality gate and the version was to receive traffic
        signature_changes:
          items: {type: string}
          type: array
          description: How its inputs, outputs, class labels and reader metadata differ from the previous default's
        missing_weights:
          items: {type: string}
          type: array
          description: Weights that were absent from the files, and were initialized
        unused_weights:
          items: {type: string}
          type: array
          description: Weights in the files that belong to no layer
        inherited_feature_names:
          anyOf:
          - items: {type: string}
            type: array
          - {type: 'null'}
          description: The default version's feature names, if the files have none and the column count is the same
      type: object
      required: [name, version, default, gate, signature_changes, missing_weights, unused_weights, inherited_feature_names]
      title: LoadResponse
    MetricResults:
      properties:
        version:
          anyOf:
          - {type: integer}
          - {type: 'null'}
          description: Null for an upload that has not been stored
        results:
          additionalProperties:
            anyOf:
            - {type: number}
            - items: {type: number}
              type: array
          type: object
        error:
          anyOf:
          - {type: string}
          - {type: 'null'}
          description: The reason that evaluation failed
      additionalProperties: true
      type: object
      required: [version, results]
      title: MetricResults
    ModelConfigResponse:
      properties:
        name: {type: string}
        platform: {type: string}
        backend: {type: string}
        max_batch_size: {type: integer}
        input:
          items: {$ref: '#/components/schemas/TensorConfig'}
          type: array
        output:
          items: {$ref: '#/components/schemas/TensorConfig'}
          type: array
      type: object
      required: [name, platform, backend, max_batch_size, input, output]
      title: ModelConfigResponse
    ModelDetailsResponse:
      properties:
        name: {type: string}
        default:
          anyOf:
          - {type: integer}
          - {type: 'null'}
          description: The version that serves URLs without a version or label
        read_only: {type: boolean, description: Whether the model is served from a PATH}
        labels:
          additionalProperties: {type: integer}
          type: object
        settings: {$ref: '#/components/schemas/InputSettings'}
        gate:
          anyOf:
          - {$ref: '#/components/schemas/GateSummary'}
          - {type: 'null'}
        versions:
          items: {$ref: '#/components/schemas/VersionDetails'}
          type: array
          description: Newest first
      type: object
      required: [name, default, read_only, labels, settings, gate, versions]
      title: ModelDetailsResponse
    ModelIdentifier:
      properties:
        name: {type: string}
        signature_name: {type: string}
        version: {type: string}
      type: object
      required: [name, version]
      title: ModelIdentifier
    ModelListResponse:
      properties:
        models:
          items: {type: string}
          type: array
          examples:
          - [digits]
      type: object
      required: [models]
      title: ModelListResponse
    ModelMetadataResponse:
      properties:
        name: {type: string}
        versions:
          items: {type: string}
          type: array
        platform: {type: string}
        inputs:
          items: {$ref: '#/components/schemas/TensorMetadata'}
          type: array
        outputs:
          items: {$ref: '#/components/schemas/TensorMetadata'}
          type: array
      type: object
      required: [name, versions, platform, inputs, outputs]
      title: ModelMetadataResponse
    ModelReadyResponse:
      properties:
        name: {type: string}
        ready: {type: boolean}
      type: object
      required: [name, ready]
      title: ModelReadyResponse
    ModelStatusResponse:
      properties:
        model_version_status:
          items: {$ref: '#/components/schemas/ModelVersionStatus'}
          type: array
      type: object
      required: [model_version_status]
      title: ModelStatusResponse
    ModelVersionStatus:
      properties:
        version: {type: string}
        state:
          type: string
          enum: [LOADING, AVAILABLE, END]
        status: {$ref: '#/components/schemas/StatusProto'}
      type: object
      required: [version, state, status]
      title: ModelVersionStatus
    NewVersionResponse:
      properties:
        name:
          type: string
          examples: [digits]
        version:
          type: integer
          examples: [2]
        default: {type: boolean, description: 'Whether this is the default version. If not, it is served at its own URL'}
        gate:
          anyOf:
          - {$ref: '#/components/schemas/GateReport'}
          - {type: 'null'}
          description: Null unless the model has a quality gate and the version was to receive traffic
        signature_changes:
          items: {type: string}
          type: array
          description: How its inputs, outputs, class labels and reader metadata differ from the previous default's
      type: object
      required: [name, version, default, gate, signature_changes]
      title: NewVersionResponse
    ParameterCounts:
      properties:
        total: {type: integer}
        trainable: {type: integer}
        non_trainable: {type: integer}
      type: object
      required: [total, trainable, non_trainable]
      title: ParameterCounts
    PredictRequest:
      description: 'Has exactly one of `instances` and `inputs`. Bytes and image files are {"b64": ...}.'
      examples:
      - instances:
        - - [0, 0, 255, 255, 255, 255, 255, 0]
          - [0, 0, 0, 0, 0, 0, 255, 0]
          - [0, 0, 0, 0, 0, 255, 255, 0]
          - [0, 0, 255, 255, 255, 255, 255, 0]
          - [0, 0, 0, 0, 255, 0, 0, 0]
          - [0, 0, 0, 255, 255, 0, 0, 0]
          - [0, 0, 0, 255, 0, 0, 0, 0]
          - [0, 0, 0, 255, 0, 0, 0, 0]
      properties:
        outputs:
          anyOf:
          - items: {type: string}
            minItems: 1
            type: array
          - {type: 'null'}
          description: Layers to return instead of the model's outputs
        top_k:
          anyOf:
          - {minimum: 1, type: integer}
          - {type: 'null'}
          description: Return each example's k highest-scoring classes and their labels
        instances:
          anyOf:
          - items: {}
            type: array
          - {type: 'null'}
          description: 'The row format: a list of examples, or of {name: example}'
        inputs:
          anyOf:
          - anyOf:
            - items: {}
              type: array
            - {additionalProperties: true, type: object}
            description: 'A tensor as nested lists, batch axis first, or {name: tensor}'
          - {type: 'null'}
        signature_name:
          anyOf:
          - {type: string}
          - {type: 'null'}
          description: A signature of a SavedModel. serving_default by default
        state:
          anyOf:
          - {additionalProperties: true, type: object}
          - {type: 'null'}
          description: A stateful model's state, from a previous response
      title: PredictRequest
      type: object
    PredictResponse:
      properties:
        predictions:
          anyOf:
          - items: {}
            type: array
          - {type: 'null'}
          description: 'For each example, its output, or {name: output}'
        outputs: {description: 'A tensor, or {name: tensor}'}
        state:
          anyOf:
          - {additionalProperties: true, type: object}
          - {type: 'null'}
          description: A stateful model's state; send it with the next request
      type: object
      title: PredictResponse
      description: Has `predictions` for a request in the row format, and `outputs` for one in the columnar format.
    ReadinessResponse:
      properties:
        ready: {type: boolean}
      type: object
      required: [ready]
      title: ReadinessResponse
    RepositoryIndexEntry:
      properties:
        name: {type: string}
        version: {type: string}
        state:
          type: string
          enum: [READY, LOADING, UNAVAILABLE]
        reason: {type: string}
      type: object
      required: [name, version, state, reason]
      title: RepositoryIndexEntry
    RepositoryIndexRequest:
      properties:
        ready: {description: List only the versions that are ready, type: boolean}
      title: RepositoryIndexRequest
      type: object
    RepositoryRequest:
      properties:
        parameters:
          additionalProperties:
            anyOf:
            - {type: boolean}
            - {type: integer}
            - {type: number}
            - {type: string}
          description: To load, `file:VERSION/NAME` holds a model file in base64
          type: object
      title: RepositoryRequest
      type: object
    RequestedOutput:
      properties:
        name: {description: The name of an output or of any layer, type: string}
        parameters:
          anyOf:
          - additionalProperties:
              anyOf:
              - {type: boolean}
              - {type: integer}
              - {type: number}
              - {type: string}
            type: object
          - {type: 'null'}
          description: binary_data, classification
      required: [name]
      title: RequestedOutput
      type: object
    RoutingResponse:
      properties:
        name: {type: string}
        version: {type: integer}
        gate:
          anyOf:
          - {$ref: '#/components/schemas/GateReport'}
          - {type: 'null'}
          description: Null if the quality gate was not evaluated
        signature_changes:
          items: {type: string}
          type: array
          description: How its inputs, outputs, class labels and reader metadata differ from the previous default's
      type: object
      required: [name, version, gate, signature_changes]
      title: RoutingResponse
    ServerMetadataResponse:
      properties:
        name: {type: string}
        version: {type: string}
        extensions:
          items: {type: string}
          type: array
      type: object
      required: [name, version, extensions]
      title: ServerMetadataResponse
    SetGateResponse:
      properties:
        rules:
          items: {type: string}
          type: array
          examples:
          - [accuracy >= 0.95]
        samples: {type: integer}
        current: {$ref: '#/components/schemas/GateReport', description: 'The result of the default version, which keeps serving
            even if it fails'}
      type: object
      required: [rules, samples, current]
      title: SetGateResponse
    SetWeightsRequest:
      additionalProperties: false
      properties:
        promote: {description: 'Make the new version the default, if it passes the quality gate', type: boolean}
        save_as:
          anyOf:
          - {type: string}
          - {type: 'null'}
          description: Store the new version under this model name. Required for a model served from a PATH
        weights:
          anyOf:
          - items: {}
            type: array
          - {additionalProperties: true, type: object}
          description: A list of all weights in order, or an object with a subset by name
      required: [weights]
      title: SetWeightsRequest
      type: object
    SignatureDef:
      properties:
        inputs:
          additionalProperties: {$ref: '#/components/schemas/TensorInfo'}
          type: object
        outputs:
          additionalProperties: {$ref: '#/components/schemas/TensorInfo'}
          type: object
        method_name: {type: string, default: tensorflow/serving/predict}
        defaults: {additionalProperties: true, type: object}
      type: object
      required: [inputs, outputs]
      title: SignatureDef
    SignatureDefMap:
      properties:
        signature_def:
          additionalProperties: {$ref: '#/components/schemas/SignatureDef'}
          type: object
      type: object
      required: [signature_def]
      title: SignatureDefMap
    SignatureMetadata:
      properties:
        signature_def: {$ref: '#/components/schemas/SignatureDefMap'}
      type: object
      required: [signature_def]
      title: SignatureMetadata
    SignatureMetadataResponse:
      properties:
        model_spec: {$ref: '#/components/schemas/ModelIdentifier'}
        metadata: {$ref: '#/components/schemas/SignatureMetadata'}
      type: object
      required: [model_spec, metadata]
      title: SignatureMetadataResponse
    StatusProto:
      properties:
        error_code: {type: string}
        error_message: {type: string}
      type: object
      required: [error_code, error_message]
      title: StatusProto
    SummaryResponse:
      properties:
        name: {type: string, description: The name under which the model is served}
        version: {type: integer}
        inputs:
          items: {$ref: '#/components/schemas/TensorSummary'}
          type: array
        outputs:
          items: {$ref: '#/components/schemas/TensorSummary'}
          type: array
        layers:
          items: {additionalProperties: true, type: object}
          type: array
        params: {$ref: '#/components/schemas/ParameterCounts'}
        labels:
          anyOf:
          - items: {type: string}
            type: array
          - {type: 'null'}
      additionalProperties: true
      type: object
      required: [name, version, inputs, outputs, layers, params]
      title: SummaryResponse
    TensorConfig:
      properties:
        name: {type: string}
        data_type:
          type: string
          examples: [TYPE_FP32]
        dims:
          items: {type: integer}
          type: array
          description: Excludes the batch axis if max_batch_size is above 0
        format:
          anyOf:
          - type: string
            enum: [FORMAT_NONE, FORMAT_NHWC, FORMAT_NCHW]
          - {type: 'null'}
          description: Only for inputs
      type: object
      required: [name, data_type, dims]
      title: TensorConfig
    TensorDimension:
      properties:
        size: {type: string, description: -1 for a dynamic dimension}
        name: {type: string}
      type: object
      required: [size]
      title: TensorDimension
    TensorInfo:
      properties:
        dtype: {type: string}
        tensor_shape: {$ref: '#/components/schemas/TensorShape'}
        name: {type: string}
      type: object
      required: [dtype, tensor_shape, name]
      title: TensorInfo
    TensorMetadata:
      properties:
        name: {type: string}
        datatype:
          type: string
          examples: [FP32]
        shape:
          items: {type: integer}
          type: array
      type: object
      required: [name, datatype, shape]
      title: TensorMetadata
    TensorShape:
      properties:
        dim:
          items: {$ref: '#/components/schemas/TensorDimension'}
          type: array
        unknown_rank: {type: boolean}
      type: object
      required: [dim]
      title: TensorShape
    TensorSummary:
      properties:
        name: {type: string}
        shape:
          items:
            anyOf:
            - {type: integer}
            - {type: 'null'}
          type: array
          description: Includes the batch axis. Null is a dynamic dimension
        dtype: {type: string}
      type: object
      required: [name, shape, dtype]
      title: TensorSummary
    TrainOnBatchRequest:
      additionalProperties: false
      examples:
      - inputs:
        - - [0, 0, 255, 255, 255, 255, 255, 0]
          - [0, 0, 0, 0, 0, 0, 255, 0]
          - [0, 0, 0, 0, 0, 255, 255, 0]
          - [0, 0, 255, 255, 255, 255, 255, 0]
          - [0, 0, 0, 0, 255, 0, 0, 0]
          - [0, 0, 0, 255, 255, 0, 0, 0]
          - [0, 0, 0, 255, 0, 0, 0, 0]
          - [0, 0, 0, 255, 0, 0, 0, 0]
        targets: [7]
      properties:
        inputs:
          anyOf:
          - items: {}
            type: array
          - {additionalProperties: true, type: object}
          description: 'A tensor as nested lists, batch axis first, or {name: tensor}'
        targets:
          anyOf:
          - items: {}
            type: array
          - {additionalProperties: true, type: object}
          description: 'A tensor as nested lists, batch axis first, or {name: tensor}'
        sample_weight:
          anyOf:
          - anyOf:
            - items: {}
              type: array
            - {additionalProperties: true, type: object}
            description: 'A tensor as nested lists, batch axis first, or {name: tensor}'
          - {type: 'null'}
        promote: {description: 'Make the new version the default, if it passes the quality gate', type: boolean}
        save_as:
          anyOf:
          - {type: string}
          - {type: 'null'}
          description: Store the new version under this model name. Required for a model served from a PATH
        loss:
          anyOf:
          - {type: string}
          - {additionalProperties: true, type: object}
          - items: {}
            type: array
          - {type: 'null'}
          description: 'The loss. Default: the model''s saved loss'
        metrics:
          anyOf:
          - {type: string}
          - {additionalProperties: true, type: object}
          - items: {}
            type: array
          - {type: 'null'}
          description: 'Metrics that ignore the sample weights. Default: the model''s saved metrics'
        weighted_metrics:
          anyOf:
          - {type: string}
          - {additionalProperties: true, type: object}
          - items: {}
            type: array
          - {type: 'null'}
          description: 'Metrics that use the sample weights. Default: the model''s saved weighted metrics'
        loss_weights:
          anyOf:
          - {type: number}
          - items: {type: number}
            type: array
          - additionalProperties: {type: number}
            type: object
          - {type: 'null'}
          description: 'The factor of each output''s loss: one number, a list, or an object by output name'
        optimizer:
          anyOf:
          - {type: string}
          - {additionalProperties: true, type: object}
          - {type: 'null'}
          description: 'The optimizer. Default: the model''s saved optimizer, which resumes from its saved state'
        class_weight:
          anyOf:
          - additionalProperties: {type: number}
            type: object
          - {type: 'null'}
          description: 'Weights by class id or label, such as {"1": 5}'
        seed: {description: The seed for shuffling and dropout, maximum: 2147483647, minimum: 0, type: integer}
      required: [inputs, targets]
      title: TrainOnBatchRequest
      type: object
    TrainOnBatchResponse:
      properties:
        name:
          type: string
          examples: [digits]
        version:
          type: integer
          examples: [2]
        default: {type: boolean, description: 'Whether this is the default version. If not, it is served at its own URL'}
        gate:
          anyOf:
          - {$ref: '#/components/schemas/GateReport'}
          - {type: 'null'}
          description: Null unless the model has a quality gate and the version was to receive traffic
        signature_changes:
          items: {type: string}
          type: array
          description: How its inputs, outputs, class labels and reader metadata differ from the previous default's
        results:
          additionalProperties:
            anyOf:
            - {type: number}
            - items: {type: number}
              type: array
          type: object
          description: The loss and metrics before the step
          examples:
          - {loss: 0.08}
      type: object
      required: [name, version, default, gate, signature_changes, results]
      title: TrainOnBatchResponse
    VersionDetails:
      properties:
        version: {type: integer}
        state:
          type: string
          enum: [AVAILABLE, LOADING, END]
        error: {type: string, description: Why the version cannot be loaded or receives no traffic; otherwise empty}
        in_memory: {type: boolean, description: Whether the responding worker has it loaded. Versions are loaded on demand}
        staged: {type: boolean, description: Whether it has never been the default version}
        origin:
          type: string
          enum: [upload, path, url, example, fit, train_on_batch, edit]
        created: {type: string, format: date-time}
        bytes: {type: integer, description: The total size of its files}
      type: object
      required: [version, state, error, in_memory, staged, origin, created, bytes]
      title: VersionDetails
    WeightEntry:
      properties:
        name:
          type: string
          examples: [dense/kernel]
        shape:
          items: {type: integer}
          type: array
        dtype: {type: string}
        trainable: {type: boolean}
        data: {description: Nested lists. Omitted with values=false}
      type: object
      required: [name, shape, dtype, trainable]
      title: WeightEntry
    WeightsResponse:
      properties:
        weights:
          items: {$ref: '#/components/schemas/WeightEntry'}
          type: array
      type: object
      required: [weights]
      title: WeightsResponse
  securitySchemes:
    bearer: {type: http, scheme: bearer, description: Required only if the server has an API key}
  responses:
    Error:
      description: Any other error
      content:
        application/json:
          schema: {$ref: '#/components/schemas/ErrorResponse'}
    Error400:
      description: The request is invalid; the message names the field
      content:
        application/json:
          schema: {$ref: '#/components/schemas/ErrorResponse'}
    Error401:
      description: The API key is missing or incorrect
      content:
        application/json:
          schema: {$ref: '#/components/schemas/ErrorResponse'}
    Error403:
      description: The request is not allowed from this origin or host
      content:
        application/json:
          schema: {$ref: '#/components/schemas/ErrorResponse'}
    Error404:
      description: The model, version or job does not exist
      content:
        application/json:
          schema: {$ref: '#/components/schemas/ErrorResponse'}
    Error406:
      description: The response cannot have any media type that Accept allows
      content:
        application/json:
          schema: {$ref: '#/components/schemas/ErrorResponse'}
    Error409:
      description: The request conflicts with the model's state
      content:
        application/json:
          schema: {$ref: '#/components/schemas/ErrorResponse'}
    Error413:
      description: The request exceeds one of the server's limits
      content:
        application/json:
          schema: {$ref: '#/components/schemas/ErrorResponse'}
    Error507:
      description: The store's disk is full
      content:
        application/json:
          schema: {$ref: '#/components/schemas/ErrorResponse'}
    Error408:
      description: The headers or the body arrived too slowly
      content:
        application/json:
          schema: {$ref: '#/components/schemas/ErrorResponse'}
    Error415:
      description: The body's media type or encoding is not supported
      content:
        application/json:
          schema: {$ref: '#/components/schemas/ErrorResponse'}
    Error429:
      description: The server is overloaded; retry after Retry-After seconds
      content:
        application/json:
          schema: {$ref: '#/components/schemas/ErrorResponse'}
    Error504:
      description: The server's deadline, or the one that the request set, expired
      content:
        application/json:
          schema: {$ref: '#/components/schemas/ErrorResponse'}
