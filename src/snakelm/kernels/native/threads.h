// How a kernel divides its work between threads, and where it gets working memory.
// A kernel has no OpenMP pragma of its own: in a graph's replay, it would get one thread.
#pragma once

#include "vectors.h"

// Does the items from `first` up to `end`.
typedef void Task(const void *context, long first, long end);

// Cuts `count` items into tasks of `grain`, and returns when all are done. A thread goes through
// neighbouring tasks in order, and then takes those that others have not reached. So a task should
// last some microseconds at least, and no result may depend on who does it. One task alone runs on
// the caller's thread at no cost, and so do the tasks of a loop within a task.
void parallel_for(long count, long grain, Task *task, const void *context);

// The grain for items that each read this many numbers.
INLINE long grain_of(long numbers) { return divide_up(1 << 14, numbers > 0 ? numbers : 1); }

// As `torch.get_num_threads`.
long thread_count(void);

// Aligned to 64 bytes, and holding anything. It is not freed: it lasts until the task or the kernel
// that asked for it returns, and then serves the next. A kernel's tasks may read the kernel's.
void *scratch(long bytes);

// For a loop that asks for more in each turn: what was asked for between these two serves again.
int scratch_in_use(void);
void release_scratch(int kept);

INLINE float *scratch_floats(long count) { return scratch(4 * count); }
INLINE float *scratch_zeros(long count) { return memset(scratch(4 * count), 0, 4 * count); }
