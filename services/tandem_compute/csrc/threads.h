// A work-stealing thread pool. A job is a parallel loop over tasks. Each thread runs its own range
// of tasks first, and then steals from the other threads' ranges.
//
// Ranges are contiguous, so a task can prefetch for the next one. OpenMP is not used because its
// barriers wait for every thread, even one that lost its core to another tier. Here a job waits
// only for tasks that have started, and idle threads soon sleep.
#pragma once
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

// How long an idle thread spins. It covers the gap between two kernels, but not between two steps.
#define SPIN_NS 50000
#define MOST_THREADS 512

typedef void (*Task)(const void *job, int index);

// One thread's range. The tasks in [end - unclaimed, end) have not started.
typedef struct {
    _Alignas(64) atomic_int unclaimed;
    int end;
} Share;

static struct {
    Share shares[MOST_THREADS];
    _Alignas(64) atomic_uint jobs;  // Counts started jobs. Idle threads watch it.
    Task task;
    const void *job;
    _Alignas(64) atomic_int unfinished;
    _Alignas(64) atomic_int sleepers, helpers;
    pthread_mutex_t one_job, sleep;
    pthread_cond_t wake;
} pool = {.one_job = PTHREAD_MUTEX_INITIALIZER, .sleep = PTHREAD_MUTEX_INITIALIZER,
          .wake = PTHREAD_COND_INITIALIZER};

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

static void take_tasks(int thread) {
    for (int threads = pool.helpers + 1, turn = 0; turn < threads; turn++) {
        Share *share = &pool.shares[(thread + turn) % threads];
        int left = atomic_load(&share->unclaimed), done = 0;
        while (left > 0) {
            if (!atomic_compare_exchange_weak(&share->unclaimed, &left, left - 1)) continue;
            // It is safe to read pool.job: no new job can start while this task is unfinished.
            pool.task(pool.job, share->end - left);
            done++, left = atomic_load(&share->unclaimed);
        }
        if (done) atomic_fetch_sub(&pool.unfinished, done);
    }
}

// The main loop of a worker thread.
static void *help(void *thread) {
    for (;;) {
        unsigned seen = atomic_load(&pool.jobs);
        take_tasks((intptr_t)thread);
        int64_t idle_since = now_ns();
        while (atomic_load(&pool.jobs) == seen && now_ns() - idle_since < SPIN_NS) {}
        if (atomic_load(&pool.jobs) != seen) continue;

        pthread_mutex_lock(&pool.sleep);
        atomic_fetch_add(&pool.sleepers, 1);
        if (atomic_load(&pool.jobs) == seen) pthread_cond_wait(&pool.wake, &pool.sleep);
        atomic_fetch_sub(&pool.sleepers, 1);
        pthread_mutex_unlock(&pool.sleep);
    }
    return NULL;
}

// Runs task(job, i) for each i in [0, count), and returns when all are done.
static void run_tasks(Task task, const void *job, int count) {
    if (count == 1) {
        task(job, 0);
        return;
    }
    pthread_mutex_lock(&pool.one_job);
    pool.task = task, pool.job = job;
    atomic_store(&pool.unfinished, count);
    for (int threads = pool.helpers + 1, thread = 0, first = 0; thread < threads; thread++) {
        int end = pool.shares[thread].end = ((int64_t)count * (thread + 1) + threads - 1) / threads;
        atomic_store(&pool.shares[thread].unclaimed, end - first);
        first = end;
    }
    atomic_fetch_add(&pool.jobs, 1);
    if (atomic_load(&pool.sleepers)) {
        pthread_mutex_lock(&pool.sleep);
        pthread_mutex_unlock(&pool.sleep);
        pthread_cond_broadcast(&pool.wake);
    }
    take_tasks(0);
    int64_t waiting_since = now_ns();
    while (atomic_load(&pool.unfinished))
        if (now_ns() - waiting_since > SPIN_NS) sched_yield();
    pthread_mutex_unlock(&pool.one_job);
}

// Grows the pool to `count` threads, the caller included.
EXPORT void tandem_start_threads(int count) {
    pthread_t thread;
    pthread_mutex_lock(&pool.one_job);
    while (pool.helpers < min(count, MOST_THREADS) - 1 &&
           !pthread_create(&thread, NULL, help, (void *)(intptr_t)(pool.helpers + 1))) {
        pthread_detach(thread);
        pool.helpers++;
    }
    pthread_mutex_unlock(&pool.one_job);
}

static atomic_bool out_of_memory;

// Each use has its own scratch buffer, because the thread that starts a job also runs its tasks.
enum { FOR_JOB, FOR_TASK, FOR_EXPERTS, USES };

// Returns a thread-local buffer, which is valid until this thread next asks for the same `use`. If
// allocation fails it returns NULL, and tandem_run returns false.
static void *scratch(int use, size_t bytes) {
    static _Thread_local void *memory[USES];
    static _Thread_local size_t capacity[USES];
    if (bytes > capacity[use]) {
        free(memory[use]);
        capacity[use] = (bytes + bytes / 4 + 63) / 64 * 64;
        memory[use] = aligned_alloc(64, capacity[use]);
        if (!memory[use]) capacity[use] = 0, out_of_memory = true;
    }
    return memory[use];
}
