// Running a list of kernels, with threads that take tasks as they are free to.
//
// The threads are OpenMP's, which are PyTorch's too: a pool of our own would compete with those,
// since they spin for milliseconds after each operation. But OpenMP's barriers wait for every
// thread, even one whose core another process has. So a whole list runs in one parallel region,
// where a kernel waits only for the tasks that were begun.
#define _GNU_SOURCE
#include "threads.h"

#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

enum { LINE = 64, MOST_BLOCKS = 32, MOST_KEPT_BYTES = 1 << 24, SPINS = 1 << 12 };

// The tasks that are left of a thread's share: the first in the low half, and the end in the high.
typedef struct {
    _Alignas(LINE) _Atomic uint64_t left;
} Share;

typedef struct {
    Task *task;
    const void *context;
    long count, grain;
} Loop;

typedef struct {
    Loop loop;
    long size;
    Share *shares;
    _Alignas(LINE) atomic_long unfinished;
    _Alignas(LINE) atomic_bool is_dismissed;
    _Atomic uint64_t cores[CPU_SETSIZE / 64];  // a bit for each that a member was found on
} Team;

typedef struct {
    void *memory;
    long bytes;
} Block;

typedef struct {
    Team *team;  // that it leads
    bool is_in_task, has_divided;
    int used;  // of the blocks
    Block blocks[MOST_BLOCKS];
} Thread;

static _Thread_local Thread self;
static pthread_key_t exiting;

static void free_blocks(void *thread) {
    for (int n = 0; n < MOST_BLOCKS; n++) free(((Thread *)thread)->blocks[n].memory);
}

__attribute__((constructor)) static void set_up(void) { pthread_key_create(&exiting, free_blocks); }

void *scratch(long bytes) {
    if (self.used == MOST_BLOCKS) abort();
    Block *block = &self.blocks[self.used++];
    if (bytes >= block->bytes) {
        free(block->memory);
        block->bytes = round_up(bytes + 1, 4096);
        if (!(block->memory = aligned_alloc(LINE, block->bytes))) abort();
        pthread_setspecific(exiting, &self);
    }
    return block->memory;
}

int scratch_in_use(void) { return self.used; }

void release_scratch(int kept) {
    while (self.used > kept) {
        Block *block = &self.blocks[--self.used];
        if (block->bytes > MOST_KEPT_BYTES) free(block->memory), *block = (Block){0};
    }
}

static void do_task(const Loop *loop, long number) {
    int used = self.used;
    bool was_in_task = self.is_in_task;
    long first = number * loop->grain;
    self.is_in_task = true;
    loop->task(loop->context, first, least(first + loop->grain, loop->count));
    self.is_in_task = was_in_task;
    release_scratch(used);
}

// A task's number, or -1. Others take from the end, which leaves the owner's memory in sequence.
static long claim(Share *share, bool is_own) {
    uint64_t left = share->left;
    while ((uint32_t)left < left >> 32) {
        uint64_t rest = is_own ? left + 1 : left - (1ul << 32);
        if (atomic_compare_exchange_weak(&share->left, &left, rest))
            return is_own ? (uint32_t)left : rest >> 32;
    }
    return -1;
}

// The loop is read only with a task in hand, since until then the leader may go on to another.
static void work(Team *team, long member) {
    long done = 0;
    for (long n = 0; n < team->size; n++) {
        Share *share = &team->shares[(member + n) % team->size];
        for (long number; (number = claim(share, n == 0)) >= 0; done++)
            do_task(&team->loop, number);
    }
    if (done) team->unfinished -= done;
}

// After a while, the thread that is waited for may be waiting for this core.
static void wait_a_moment(long *spins) {
    if (++*spins < SPINS) _mm_pause();
    else sched_yield();
}

// Whether no other member was here first.
static bool claim_core(Team *team) {
    unsigned core = sched_getcpu();
    uint64_t bit = 1ul << core % 64;
    return core >= CPU_SETSIZE || !(atomic_fetch_or(&team->cores[core / 64], bit) & bit);
}

// Beside a busy process, Linux is as content with two of our threads on a core as with one of them
// and that process. But in OpenMP's barriers each of the two would spin through the other's turn.
static void move_to_another_core(Team *team) {
    cpu_set_t allowed, others;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
    others = allowed;
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (team->cores[core / 64] >> core % 64 & 1) CPU_CLR(core, &others);
    if (!CPU_COUNT(&others) || sched_setaffinity(0, sizeof others, &others)) return;
    sched_setaffinity(0, sizeof allowed, &allowed);
    claim_core(team);
}

static void help(Team *team, long member) {
    if (!claim_core(team)) move_to_another_core(team);
    for (long spins = 0; !team->is_dismissed; wait_a_moment(&spins)) {
        uint64_t left = team->shares[member].left;
        if ((uint32_t)left < left >> 32) work(team, member), spins = 0;
    }
}

static void lead(const void *loop) {
    Team *team = self.team;
    team->loop = *(const Loop *)loop;
    long tasks = divide_up(team->loop.count, team->loop.grain);
    atomic_store_explicit(&team->unfinished, tasks, memory_order_relaxed);
    for (long n = team->size - 1; n >= 0; n--) {
        uint64_t first = divide_up(tasks * n, team->size);
        uint64_t end = divide_up(tasks * (n + 1), team->size);
        atomic_store_explicit(&team->shares[n].left, end << 32 | first, memory_order_release);
    }
    work(team, 0);
    for (long spins = 0; team->unfinished;) wait_a_moment(&spins);
}

static void with_team(void (*leader)(const void *), const void *argument) {
    long size = thread_count();
    Share shares[size];
    memset(shares, 0, sizeof shares);
    Team team = {.size = size, .shares = shares};
    claim_core(&team);
#pragma omp parallel num_threads(size)
    if (omp_get_thread_num()) {
        help(&team, omp_get_thread_num());
    } else {
        self.team = &team;
        leader(argument);
        self.team = NULL;
        team.is_dismissed = true;
    }
}

long thread_count(void) { return self.team ? self.team->size : omp_get_max_threads(); }

void parallel_for(long count, long grain, Task *task, const void *context) {
    Loop loop = {task, context, count, grain};
    if (count <= grain || self.is_in_task || thread_count() == 1) {
        for (long number = 0; number * grain < count; number++) do_task(&loop, number);
        return;
    }
    self.has_divided = true;
    if (self.team) lead(&loop);
    else with_team(lead, &loop);
}

// The calls are words, as library.py's `Calls` writes them.
typedef struct {
    const int64_t *next, *end;
} Calls;

enum { INTEGER, REAL, ARRAY, MOST_INTEGERS = 24, MOST_REALS = 8 };

// x86-64 passes floats apart from integers and pointers, each kind in its order, and a function
// ignores those that it does not take. So this one type can call every kernel.
#define EIGHT(x, n) x[n], x[n + 1], x[n + 2], x[n + 3], x[n + 4], x[n + 5], x[n + 6], x[n + 7]
#define EIGHT_OF(type) type, type, type, type, type, type, type, type
typedef void Kernel(EIGHT_OF(float), EIGHT_OF(int64_t), EIGHT_OF(int64_t), EIGHT_OF(int64_t));

static void call_each(const void *calls) {
    for (Calls rest = *(const Calls *)calls; rest.next < rest.end;) {
        Kernel *kernel = (Kernel *)*rest.next++;
        int64_t integers[MOST_INTEGERS] = {0}, *integer = integers;
        float reals[MOST_REALS] = {0}, *real = reals;
        for (long count = *rest.next++; count; count--) {
            int64_t kind = *rest.next++;
            if (kind == REAL) memcpy(real++, rest.next, sizeof *real);
            else *integer++ = kind == ARRAY ? (int64_t)rest.next : *rest.next;
            rest.next += kind == ARRAY ? sizeof(Array) / sizeof *rest.next : 1;
        }
        // The last step's weights have pushed the next call out of the caches.
        for (int line = 0; line < 12; line++) __builtin_prefetch((char *)rest.next + line * LINE);
        kernel(EIGHT(reals, 0), EIGHT(integers, 0), EIGHT(integers, 8), EIGHT(integers, 16));
        release_scratch(0);
    }
}

// Returns whether any of the kernels had work for several threads. If that is `expected`, the
// threads stay together from the first to the last.
bool run(const int64_t *words, int64_t count, bool expected) {
    Calls calls = {words, words + count};
    self.has_divided = false;
    if (expected) with_team(call_each, &calls);
    else call_each(&calls);
    return self.has_divided;
}
