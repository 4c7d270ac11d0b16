// A pool whose threads take tasks from one counter.
//
// OpenMP would wait at each barrier for every thread, even one that lost its core to another tier.
// Here a job waits only for tasks already begun, and idle threads soon sleep.
#pragma once
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

// Longer than the gap between two kernels of a step, shorter than the gap between two steps.
#define SPIN_NS 50000

typedef void (*Task)(const void *job, int index);

static struct {
    _Alignas(64) atomic_int unclaimed;
    atomic_int unfinished;
    Task task;
    const void *job;
    int count;
    _Alignas(64) atomic_int sleepers;
    int helpers;
    pthread_mutex_t one_job, sleep;
    pthread_cond_t wake;
} pool = {.one_job = PTHREAD_MUTEX_INITIALIZER, .sleep = PTHREAD_MUTEX_INITIALIZER,
          .wake = PTHREAD_COND_INITIALIZER};

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

static void take_tasks(void) {
    int left = atomic_load(&pool.unclaimed);
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&pool.unclaimed, &left, left - 1)) continue;
        // The job cannot be replaced now: this task is unfinished.
        pool.task(pool.job, pool.count - left);
        atomic_fetch_sub(&pool.unfinished, 1);
        left = atomic_load(&pool.unclaimed);
    }
}

static void *help(void *unused) {
    for (;;) {
        take_tasks();
        int64_t idle_since = now_ns();
        while (!atomic_load(&pool.unclaimed) && now_ns() - idle_since < SPIN_NS) {}
        if (atomic_load(&pool.unclaimed)) continue;

        pthread_mutex_lock(&pool.sleep);
        atomic_fetch_add(&pool.sleepers, 1);
        if (!atomic_load(&pool.unclaimed)) pthread_cond_wait(&pool.wake, &pool.sleep);
        atomic_fetch_sub(&pool.sleepers, 1);
        pthread_mutex_unlock(&pool.sleep);
    }
    return unused;
}

static void run_tasks(Task task, const void *job, int count) {
    if (count == 1) {
        task(job, 0);
        return;
    }
    pthread_mutex_lock(&pool.one_job);
    pool.task = task, pool.job = job, pool.count = count;
    atomic_store(&pool.unfinished, count);
    atomic_store(&pool.unclaimed, count);
    if (atomic_load(&pool.sleepers)) {
        pthread_mutex_lock(&pool.sleep);
        pthread_mutex_unlock(&pool.sleep);
        pthread_cond_broadcast(&pool.wake);
    }
    take_tasks();
    int64_t waiting_since = now_ns();
    while (atomic_load(&pool.unfinished))
        if (now_ns() - waiting_since > SPIN_NS) sched_yield();
    pthread_mutex_unlock(&pool.one_job);
}

// Grows the pool to `count` threads, the caller included.
EXPORT void tandem_start_threads(int count) {
    pthread_t thread;
    while (pool.helpers < count - 1 && !pthread_create(&thread, NULL, help, NULL)) {
        pthread_detach(thread);
        pool.helpers++;
    }
}

static atomic_bool out_of_memory;

// The thread that starts a job also runs its tasks, so the two cannot share memory.
enum { FOR_JOB, FOR_TASK, FOR_EXPERTS, USES };

// This thread's working memory, valid until it next asks for that use. NULL fails the program.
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
