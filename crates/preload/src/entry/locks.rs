//! Locks, condition variables and semaphores, which are wrapped only so that a fiber can park on them.

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute;
use std::ptr::null;

use libc::{
    CLOCK_REALTIME, clockid_t, pthread_cond_t, pthread_mutex_t, pthread_once_t, pthread_rwlock_t, sem_t, timespec,
};
use tollfree_blocking::calls::mutexes::TimedLock;
use tollfree_blocking::calls::rwlocks::{self, Way};
use tollfree_blocking::calls::{self, Limit, conditions, mutexes, once, semaphores};

use crate::next::{EntryPoint, Next, Reach};

type Mutex = *mut pthread_mutex_t;
type RwLock = *mut pthread_rwlock_t;
type Variable = *mut pthread_cond_t;
type Time = *const timespec;

unsafe fn timed() -> TimedLock {
    transmute::<*mut c_void, TimedLock>(pthread_mutex_timedlock::NEXT.address())
}

const READING: Way =
    Way { writes: false, try_lock: pthread_rwlock_tryrdlock::next, timed: pthread_rwlock_timedrdlock::next };
const WRITING: Way =
    Way { writes: true, try_lock: pthread_rwlock_trywrlock::next, timed: pthread_rwlock_timedwrlock::next };

/// C11's types are pthread's under other names, and its results are `thrd_success`, `_busy`, `_error` and `_timedout`.
fn as_c11(outcome: c_int) -> c_int {
    match outcome {
        0 => 0,
        libc::EBUSY => 1,
        libc::ETIMEDOUT => 4,
        _ => 2,
    }
}

entries! {
    fn pthread_mutex_lock(mutex: Mutex) -> c_int, parks mutexes::lock(mutex, timed(), || next!());
    fn pthread_mutex_trylock(mutex: Mutex) -> c_int, parks mutexes::try_lock(mutex, || next!());
    fn pthread_mutex_timedlock(mutex: Mutex, time: Time) -> c_int,
        parks mutexes::lock_until(mutex, (CLOCK_REALTIME, time), timed(), || next!());
    fn pthread_mutex_clocklock(mutex: Mutex, clock: clockid_t, time: Time) -> c_int,
        parks mutexes::lock_until(mutex, (clock, time), timed(), || next!());
    fn pthread_mutex_unlock(mutex: Mutex) -> c_int, parks mutexes::before_unlock(mutex);
    fn pthread_cond_clockwait(variable: Variable, mutex: Mutex, clock: clockid_t, time: Time) -> c_int,
        parks conditions::wait(variable, mutex, || Limit::at(clock, time));

    fn pthread_rwlock_rdlock(lock: RwLock) -> c_int,
        wraps rwlocks::lock(lock, READING, Some(Limit::NONE), || next!());
    fn pthread_rwlock_wrlock(lock: RwLock) -> c_int,
        wraps rwlocks::lock(lock, WRITING, Some(Limit::NONE), || next!());
    fn pthread_rwlock_timedrdlock(lock: RwLock, time: Time) -> c_int,
        wraps rwlocks::lock(lock, READING, Limit::at(CLOCK_REALTIME, time), || next!());
    fn pthread_rwlock_timedwrlock(lock: RwLock, time: Time) -> c_int,
        wraps rwlocks::lock(lock, WRITING, Limit::at(CLOCK_REALTIME, time), || next!());
    fn pthread_rwlock_clockrdlock(lock: RwLock, clock: clockid_t, time: Time) -> c_int,
        wraps rwlocks::lock(lock, READING, Limit::at(clock, time), || next!());
    fn pthread_rwlock_clockwrlock(lock: RwLock, clock: clockid_t, time: Time) -> c_int,
        wraps rwlocks::lock(lock, WRITING, Limit::at(clock, time), || next!());
    fn pthread_rwlock_tryrdlock(lock: RwLock) -> c_int, wraps rwlocks::note_attempt(lock, READING, next!());
    fn pthread_rwlock_trywrlock(lock: RwLock) -> c_int, wraps rwlocks::note_attempt(lock, WRITING, next!());
    fn pthread_rwlock_unlock(lock: RwLock) -> c_int, wraps rwlocks::before_unlock(lock);
    fn pthread_once(control: *mut pthread_once_t, routine: extern "C" fn()) -> c_int,
        wraps once::run(control, routine, pthread_once::next, || next!());

    fn sem_wait(semaphore: *mut sem_t) -> c_int, parks semaphores::wait(semaphore, Some(Limit::NONE));
    fn sem_timedwait(semaphore: *mut sem_t, time: Time) -> c_int,
        parks semaphores::wait(semaphore, Limit::at(CLOCK_REALTIME, time));
    fn sem_clockwait(semaphore: *mut sem_t, clock: clockid_t, time: Time) -> c_int,
        parks semaphores::wait(semaphore, Limit::at(clock, time));

    fn mtx_lock(mutex: Mutex) -> c_int, parks Some(as_c11(pthread_mutex_lock::real(mutex)));
    fn mtx_trylock(mutex: Mutex) -> c_int, parks Some(as_c11(pthread_mutex_trylock::real(mutex)));
    fn mtx_timedlock(mutex: Mutex, time: Time) -> c_int, parks Some(as_c11(pthread_mutex_timedlock::real(mutex, time)));
    fn mtx_unlock(mutex: Mutex) -> c_int, parks mutexes::before_unlock(mutex);
    fn call_once(control: *mut pthread_once_t, routine: extern "C" fn()) -> (),
        wraps once::run(control, routine, pthread_once::next, || next!());
    fn cnd_wait(variable: Variable, mutex: Mutex) -> c_int,
        parks conditions::wait(variable, mutex, || Some(Limit::NONE)).map(as_c11);
    fn cnd_timedwait(variable: Variable, mutex: Mutex, time: Time) -> c_int,
        parks conditions::wait(variable, mutex, || Limit::at(CLOCK_REALTIME, time)).map(as_c11);
    fn cnd_signal(variable: Variable) -> c_int, when conditions::has_waiters() => then_wake(real!(), variable, false);
    fn cnd_broadcast(variable: Variable) -> c_int, when conditions::has_waiters() => then_wake(real!(), variable, true);
}

/// libc's call comes first, because a fiber that has been woken may free the variable.
unsafe fn then_wake(outcome: c_int, variable: Variable, wakes_all: bool) -> c_int {
    conditions::wake_redirected(variable, wakes_all);
    outcome
}

const VERSION: &CStr = c"GLIBC_2.3.2";

/// Defines the current version of functions that libc has an older one of. The library that links this crate gives them
/// that version. Each goes on to libc unless its body gives a result.
macro_rules! versioned {
    ($($next:ident: fn $name:ident($($argument:ident: $kind:ty),*) $body:block)*) => {
        $(
            static $next: Next = Next::versioned(concat!(stringify!($name), "\0"), &VERSION);

            /// Stands in for libc's function.
            ///
            /// # Safety
            ///
            /// As for that function.
            pub unsafe extern "C-unwind" fn $name($($argument: $kind),*) -> c_int {
                type Function = unsafe extern "C-unwind" fn($($kind),*) -> c_int;
                $body.unwrap_or_else(|| transmute::<*mut c_void, Function>($next.address())($($argument),*))
            }
        )*

        pub const VERSIONED: &[EntryPoint] = &[$(EntryPoint::new(&$next, Reach::Exported, null())),*];
    };
}

#[inline(never)]
unsafe fn wait_redirected(variable: Variable, mutex: Mutex, time: Option<Time>) -> Option<c_int> {
    conditions::wait(variable, mutex, || {
        time.map_or(Some(Limit::NONE), |time| Limit::at(conditions::clock_of(variable), time))
    })
}

versioned! {
    WAIT: fn pthread_cond_wait(variable: Variable, mutex: Mutex) {
        if calls::is_possible() { wait_redirected(variable, mutex, None) } else { None }
    }
    TIMEDWAIT: fn pthread_cond_timedwait(variable: Variable, mutex: Mutex, time: Time) {
        if calls::is_possible() { wait_redirected(variable, mutex, Some(time)) } else { None }
    }
    SIGNAL: fn pthread_cond_signal(variable: Variable) {
        conditions::has_waiters().then(|| then_wake(call(&SIGNAL, variable), variable, false))
    }
    BROADCAST: fn pthread_cond_broadcast(variable: Variable) {
        conditions::has_waiters().then(|| then_wake(call(&BROADCAST, variable), variable, true))
    }
    // A reference with no version comes to the four above. These would otherwise be the old version's, on another layout.
    INIT: fn pthread_cond_init(variable: Variable, attributes: *const c_void) { None }
    DESTROY: fn pthread_cond_destroy(variable: Variable) { None }
}

unsafe fn call(next: &Next, variable: Variable) -> c_int {
    transmute::<*mut c_void, unsafe extern "C-unwind" fn(Variable) -> c_int>(next.address())(variable)
}
