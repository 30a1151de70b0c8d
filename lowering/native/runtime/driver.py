"""Running the tasks of one call on XLA's thread pool. This is compiled once, for all kernels.

The calling thread takes tasks too, so a busy pool delays a call but cannot deadlock it. A pool
thread may start after the call has returned, so what they share, the job, is on the heap, and the
last to leave frees it.
"""

import mmap

from numba import cfunc, types

from jaxops.lowering.native.runtime import ffi, schedule
from jaxops.lowering.native.runtime.pointers import call, call_xla, fetch_and_add, set_word, word

# The words of a job.
_NEXT_TASK, _FINISHED, _USERS, _TASKS, _FRAME, _ENTRY, _THREADS, _JOB_WORDS = range(8)

_VERSION = ffi.KNOWN_VERSIONS[0][0] | ffi.KNOWN_VERSIONS[0][1] << 32
_ADVISE_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", 0)
_PAGE = mmap.PAGESIZE

_calloc = types.ExternalFunction("calloc", types.int64(types.int64, types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))
_madvise = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))
_yield = types.ExternalFunction("sched_yield", types.int32())


@cfunc(types.int64(types.int64))
def _work(job: int) -> int:
    """Take tasks until none is left, then let go of the job."""
    while True:
        task = fetch_and_add(job, _NEXT_TASK, 1)
        if task >= word(job, _TASKS):
            break
        call(word(job, _ENTRY), (word(job, _FRAME), task))
        fetch_and_add(job, _FINISHED, 1)
    if fetch_and_add(job, _USERS, -1) == 1:
        _free(job)
    return 0


_WORK = _work.address


@cfunc(types.int64(types.int64, types.int64))
def run(frame: int, entry: int) -> int:
    """An FFI handler, but for ``entry``: the address of a function of the frame and a task."""
    extension = word(frame, ffi.FRAME_EXTENSION)
    if (
        extension
        and word(extension, ffi.EXTENSION_TYPE) & 0xFFFFFFFF == ffi.METADATA_EXTENSION_TYPE
    ):
        # This is no call: XLA is registering the handler, and asks what version it speaks.
        set_word(word(extension, ffi.EXTENSION_METADATA), ffi.METADATA_VERSION, _VERSION)
        set_word(word(extension, ffi.EXTENSION_METADATA), ffi.METADATA_TRAITS, 0)
        return 0

    words = word(word(word(frame, ffi.FRAME_OPERANDS), 0), ffi.BUFFER_DATA)
    for i in range(word(frame, ffi.FRAME_RESULT_COUNT)):
        size = word(words, schedule.HEADER_WORDS + i)
        if size and _ADVISE_HUGE_PAGES:
            data = word(word(word(frame, ffi.FRAME_RESULTS), i), ffi.BUFFER_DATA)
            _madvise(data + -data % _PAGE, size - _PAGE, _ADVISE_HUGE_PAGES)

    tasks = word(words, schedule.TASKS)
    job = _calloc(_JOB_WORDS, 8) if tasks > 1 else 0
    if not job:
        for task in range(tasks):
            call(entry, (frame, task))
        return 0
    set_word(job, _USERS, 2)  # this thread, once as a worker and once to wait
    set_word(job, _TASKS, tasks)
    set_word(job, _FRAME, frame)
    set_word(job, _ENTRY, entry)

    # Without a pool, or if it refuses a task, this thread does the work.
    api, context = word(frame, ffi.FRAME_API), word(frame, ffi.FRAME_CONTEXT)
    error = call_xla(word(api, ffi.API_THREAD_COUNT), (context, job + 8 * _THREADS))
    helpers = min(word(job, _THREADS), tasks) - 1
    while helpers > 0 and not error:
        helpers -= 1
        fetch_and_add(job, _USERS, 1)
        error = call_xla(word(api, ffi.API_SCHEDULE), (context, _WORK, job))
        if error:
            fetch_and_add(job, _USERS, -1)
    if error:
        call_xla(word(api, ffi.API_DESTROY_ERROR), (error,))

    call(_WORK, (job,))
    while fetch_and_add(job, _FINISHED, 0) < tasks:
        _yield()
    if fetch_and_add(job, _USERS, -1) == 1:
        _free(job)
    return 0
