"""The largest size of each kind that jaxslide takes. Each is far above real use.

Sizes in tokens are bounded by the model's context as well.
"""

NO_LIMIT = 2**30  # more than any count of tokens, and still an int32 with a length added
MAX_ROWS = 2**16
MAX_FIXED_WIDTH = 2**17  # of `generate`'s arrays, unless the model's context is longer
MAX_BATCH_TOKENS = 2**28
MAX_DRAFT_TOKENS = 1024
MAX_LORA_RANK = 4096
DEFAULT_LORA_RANK = 8  # here, so that the command line can read it without JAX
MAX_STEPS = 10**9
MAX_STOP_STRINGS = 1024
MAX_TOP_LOGPROBS = 256
MAX_GRAMMAR_CHARACTERS = 2**22
MAX_GRAMMAR_SECONDS = 3
MAX_GRAMMAR_BYTES = 2**30
MAX_MULTIPLE_DIGITS = 5
MAX_CHARACTERS = 2**26
MAX_CHARACTERS_PER_TOKEN = 64
MAX_NESTING = 100
MAX_INLINED_VALUES = 2**16

# For one call to the server, whose clients share the machine.
MAX_BODY_BYTES = 2**25
MAX_BODY_VALUES = 2**20
MAX_REQUEST_CHARACTERS_PER_TOKEN = 16
MAX_CHOICES = 128
MAX_REQUEST_IMAGES = 16
MAX_REQUEST_PIXELS = 10**8
MAX_SENT_IMAGE_PIXELS = 52 * 10**6
MAX_SENT_IMAGE_SIDE = 2**14
MAX_SCHEMA_CHARACTERS = 2**17
MAX_STOP_CHARACTERS = 256
MAX_RESPONSE_TOKENS = 2**20  # with each of the top logprobs counted as one
MAX_STALL_SECONDS = 20
MAX_UPLOAD_SECONDS = 300

MAX_BODIES_BYTES = 2**28  # of all the calls that are being read at one time
