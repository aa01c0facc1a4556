/* What zmq_socket_monitor reports. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <zmq.h>

struct socket_event {
    uint16_t kind; /* ZMQ_EVENT_... */
    int value;     /* A descriptor or an error, by the kind. */
};

/* Never waits. Returns false if there is none. */
static inline bool socket_event_next(void *monitor, struct socket_event *event)
{
    /* An event is two frames: those two numbers, and the endpoint. */
    char frame[sizeof event->kind + sizeof event->value];
    if (zmq_recv(monitor, frame, sizeof frame, ZMQ_DONTWAIT) != sizeof frame) return false;
    memcpy(&event->kind, frame, sizeof event->kind);
    memcpy(&event->value, frame + sizeof event->kind, sizeof event->value);
    zmq_recv(monitor, frame, 0, 0);
    return true;
}
