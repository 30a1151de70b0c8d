"""Running the tasks of one call on XLA's thread pool. This is compiled once, for all kernels.

The calling thread takes tasks too, so a busy pool delays a call but cannot deadlock it. A pool
thread may start after the call has returned, so what they share, the job, is on the heap, and the
last to leave frees it.
"""

import ctypes
import mmap

from llvmlite import ir

from jaxops.lowering.native.runtime import ffi, schedule
from jaxops.lowering.native.runtime.builder import (
    Int,
    Variable,
    either,
    function,
    leave,
    loop,
    minimum,
    when,
    while_,
)
from jaxops.lowering.native.runtime.pointers import (
    address_of,
    call,
    call_c,
    call_xla,
    fetch_and_add,
    set_word,
    word,
)

RUN, _WORK = "jaxops_run", "jaxops_work"

# The words of a job.
_NEXT_TASK, _FINISHED, _FAULTS, _USERS, _TASKS, _FRAME, _ENTRY, _THREADS, _JOB_WORDS = range(9)

_ADVISE_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", 0)
_FAULT = ctypes.create_string_buffer(b"a native kernel of jaxops reached outside a buffer")


def emit() -> ir.Module:
    """A module with ``RUN(frame, entry)``, which is an FFI handler but for ``entry``.

    That is the address of a function of the frame and a task, which returns 1 after a fault.
    """
    module = ir.Module()
    with function(module, _WORK, 1) as (job,):
        _work(job)
    with function(module, RUN, 2) as (frame, entry):
        _answer_registration(frame)
        words = word(frame, ffi.FRAME_OPERANDS, 0, ffi.BUFFER_DATA)
        if _ADVISE_HUGE_PAGES:
            _ask_for_huge_pages(frame, words)
        with when(_run_tasks(frame, entry, word(words, schedule.TASKS)) > 0):
            create_error = word(frame, ffi.FRAME_API, ffi.API_CREATE_ERROR)
            leave(call_xla(create_error, ctypes.addressof(_FAULT), ffi.OUT_OF_RANGE))
    return module


def _work(job: Int) -> None:
    """Take tasks until none is left, then let go of the job."""
    task = Variable(fetch_and_add(job, _NEXT_TASK, 1))
    with while_(lambda: task.get() < word(job, _TASKS)):
        with when(call(word(job, _ENTRY), word(job, _FRAME), task.get()) > 0):
            fetch_and_add(job, _FAULTS, 1)
        fetch_and_add(job, _FINISHED, 1)
        task.set(fetch_and_add(job, _NEXT_TASK, 1))
    _let_go(job)


def _let_go(job: Int) -> None:
    with when(fetch_and_add(job, _USERS, -1) == 1):
        call_c("free", job)


def _answer_registration(frame: Int) -> None:
    """Return early if this is no call, and XLA is asking what version the handler speaks."""
    major, minor = ffi.version(ffi.installed_header())
    extension = word(frame, ffi.FRAME_EXTENSION)
    with (
        when(extension != 0),
        when(word(extension, ffi.EXTENSION_TYPE) & 0xFFFFFFFF == ffi.METADATA_EXTENSION_TYPE),
    ):
        metadata = word(extension, ffi.EXTENSION_METADATA)
        set_word(metadata, ffi.METADATA_VERSION, major | minor << 32)
        # The traits are half a word.
        set_word(metadata, ffi.METADATA_TRAITS, word(metadata, ffi.METADATA_TRAITS) & -(2**32))
        leave(0)


def _ask_for_huge_pages(frame: Int, words: Int) -> None:
    for i in loop(0, word(frame, ffi.FRAME_RESULT_COUNT)):
        size = word(words, schedule.HEADER_WORDS + i)
        with when(size > 0):
            data = word(frame, ffi.FRAME_RESULTS, i, ffi.BUFFER_DATA)
            first_page = data + (mmap.PAGESIZE - 1) & -mmap.PAGESIZE
            call_c("madvise", first_page, size - mmap.PAGESIZE, _ADVISE_HUGE_PAGES)


def _run_tasks(frame: Int, entry: Int, tasks: Int) -> Int:
    """How many of them faulted."""
    job, faults = Variable(0), Variable(0)
    with when(tasks > 1):
        job.set(call_c("calloc", _JOB_WORDS, 8))
    with either(job.get() != 0) as (then, otherwise):
        with then:
            faults.set(_share_tasks(job.get(), frame, entry, tasks))
        with otherwise:
            for task in loop(0, tasks):
                faults.add(call(entry, frame, task))
    return faults.get()


def _share_tasks(job: Int, frame: Int, entry: Int, tasks: Int) -> Int:
    set_word(job, _USERS, 2)  # this thread, once as a worker and once to wait
    set_word(job, _TASKS, tasks)
    set_word(job, _FRAME, frame)
    set_word(job, _ENTRY, entry)

    # Without a pool, or if it refuses a task, this thread does the work.
    api, context = word(frame, ffi.FRAME_API), word(frame, ffi.FRAME_CONTEXT)
    error = Variable(call_xla(word(api, ffi.API_THREAD_COUNT), context, job + 8 * _THREADS))
    for _ in loop(1, minimum(word(job, _THREADS), tasks)):
        with when(error.get() == 0):
            fetch_and_add(job, _USERS, 1)
            error.set(call_xla(word(api, ffi.API_SCHEDULE), context, address_of(_WORK), job))
            with when(error.get() != 0):
                fetch_and_add(job, _USERS, -1)
    with when(error.get() != 0):
        call_xla(word(api, ffi.API_DESTROY_ERROR), error.get())

    call_c(_WORK, job)
    with while_(lambda: fetch_and_add(job, _FINISHED, 0) < tasks):
        call_c("sched_yield")
    faults = word(job, _FAULTS)
    _let_go(job)
    return faults
