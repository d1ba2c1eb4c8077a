"""The heuristic numbers of reading, writing and starting clusters."""

# Requests to an object store that are under way at once: enough to hide its latency.
REQUESTS_AT_ONCE = 32
# Fetching this much takes about as long as one more request, so a smaller read wastes time.
REQUEST_BYTES = 2**20
# Narrow rows are worth a read from this many up, so that a tight memory limit can be met.
ROWS_WORTH_A_READ = 256
# Seconds to wait before each new try of a read, and for a web server that sends nothing.
READ_RETRY_PAUSES, SILENT_SERVER_SECONDS = (0.1, 0.5, 2.0), 300
# Temporary copies that a process keeps. Each is an open file, and unpacked text is large.
MOST_DOWNLOADED_FILES, MOST_UNPACKED_FILES = 64, 4
# joblib turns arrays in memory into memmaps unasked, so results for small ones stay in memory.
SMALL_MEMMAP_BYTES = 2**25
# A store's own fill value may be data, such as 0, 1 or 255. From this size up it means "missing".
LEAST_SENTINEL = 999
# After this many half-lives a weight counts for nothing, and would be slow to compute with.
MOST_HALF_LIVES = 100

# A layout is called slow if whole chunks of rows are this large, or there are many small chunks.
TALL_CHUNK_BYTES, SMALL_CHUNK_BYTES, MANY_CHUNKS = 2**28, 2**17, 2**12
# A chunk that is decoded more often than this in a pass earns a warning.
MOST_DECODINGS_A_PASS = 2
# The stores that one task confirms to be there, at a request each.
STORES_CONFIRMED_A_TASK = 8
# The share of the time that optional checks for changed files may take.
CHANGE_CHECK_SHARE = 0.01
# The most that opening data may decode, so that rows added later are not taken for a change.
CHANGE_CHECKSUM_BYTES = 2**26
# The first few tell the kind of an xarray group's arrays, and of a lazy column's objects.
EXAMINED_GROUP_MEMBERS, EXAMINED_FRAME_CELLS = 4, 100

# Batches of Parquet take little memory, but each costs some microseconds a column.
PARQUET_BATCH_BYTES, PARQUET_LEAST_BATCH_ROWS = 2**22, 512
# Without a buffer, pyarrow reads a column of a row group whole.
PARQUET_BUFFER_BYTES = 2**16
# Lists are read this few at a time while their length is not yet known.
PARQUET_HEAD_ROWS = 16

# Text is read in chunks, of which the first must show the encoding and the separator.
CSV_CHUNK_BYTES = 2**16
# A piece must dwarf the cost of a call to the parser, which grows with the columns.
CSV_PIECE_BYTES, CSV_LEAST_PIECE_LINES = 2**21, 32
# A longer row is taken for a quote that is never closed, before it fills the memory.
CSV_LONGEST_ROW_BYTES = 2**26
# The detector of separators is slow, above all on long words. It must see more than a title.
CSV_DETECTOR_LINES, CSV_DETECTOR_WORD_LENGTH = 100, 40
# Columns are judged by this much of a table. Every later cell is checked as it is read.
CSV_EXAMINED_LINES, CSV_EXAMINED_CELLS, CSV_LEAST_EXAMINED_ROWS = 1000, 100_000, 8
# This many values rise or fall throughout by chance once in 20,000.
CSV_LONG_RUN = 8
# Fewer and smaller numbers in even steps, such as 1, 2, 3, are too common a row to be doubted.
CSV_LEAST_SCALE_LENGTH, CSV_LEAST_SCALE_VALUE = 5, 100
# An outlier lies this many of its column's ranges away from the column's middle.
CSV_OUTLIER_RANGES = 3
# A row that is not labelled as a total is suspect only if it is this many times the largest other.
CSV_LEAST_TOTAL_RATIO = 2
# One varied decimal in ten begins with a zero, so this many lack it by chance once in 40,000.
CSV_MANY_DECIMALS, CSV_VARIED_DECIMALS = 100, 10

# A task is blamed for each death of a worker that held it, and batch workers end in bursts.
# With many more, a task that does kill its worker would go on for long.
LEAST_ALLOWED_FAILURES = 7
# By default dask gives up a worker that takes 15 s to restart, and starts no other in its place.
LOST_WORKER_TIMEOUT = "1h"
# How long a client, and a worker, wait for a scheduler: a wrong address should soon show.
JOIN_SECONDS, WORKER_JOIN_SECONDS = 30, 60
# How often to look whether a cluster is up, and how long its workers have to leave by themselves.
CLUSTER_POLL_SECONDS, WORKER_EXIT_SECONDS = 0.1, 10
