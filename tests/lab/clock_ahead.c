/* For LD_PRELOAD: the clocks read a day later, and deadlines on the monotonic one are moved back to match. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <time.h>

#define DAY 86400
#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define EARLIER(time, by) (&(struct timespec){(time)->tv_sec - (by), (time)->tv_nsec})

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = REAL(clock_gettime)(clock, time);
    if (clock == CLOCK_MONOTONIC || clock == CLOCK_REALTIME) time->tv_sec += DAY;
    return result;
}

int clock_nanosleep(clockid_t clock, int flags, const struct timespec *time, struct timespec *left) {
    return REAL(clock_nanosleep)(clock, flags, EARLIER(time, clock == CLOCK_MONOTONIC && flags ? DAY : 0), left);
}

int sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *time) {
    return REAL(sem_clockwait)(semaphore, clock, EARLIER(time, clock == CLOCK_MONOTONIC ? DAY : 0));
}

/* Python's interpreter lock waits here, on the monotonic clock. */
int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex, const struct timespec *time) {
    return pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, EARLIER(time, DAY));
}
