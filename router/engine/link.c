/* The link's life, its orders, and the sorting of what the ranks send. */
#include "common/memory.h"
#include "common/message.h"
#include "common/numbers.h"
#include "router/engine/link_state.h"

struct link *link_create(const struct settings *settings, struct error *err)
{
    if (!hosts_check(settings, err)) return NULL;
    struct link *link = NEW(struct link);
    link->settings = settings;
    link->rank_count = settings->tensor_parallel;
    for (size_t i = 0; i < MAX_OPEN_STEPS; i++) zmq_msg_init(&link->answers[i].rows);
    zmq_msg_init(&link->sent_plan);
    if (link_socket_open(&link->socket, settings->link_dir, err) && hosts_open(link, err)) return link;
    link_destroy(link);
    return NULL;
}

void link_destroy(struct link *link)
{
    if (!link) return;
    link_socket_close(&link->socket);
    for (uint32_t i = 0; i < link->rank_count; i++) buffer_free(&link->ranks[i].identity);
    hosts_close(link);
    free(link->own_folder);
    buffer_free(&link->arithmetic);
    arena_free(&link->hello_arena);
    arena_free(&link->drafts_arena);
    arena_free(&link->reply_arena);
    free(link->plan_room);
    zmq_msg_close(&link->sent_plan);
    for (size_t i = 0; i < MAX_OPEN_STEPS; i++) {
        zmq_msg_close(&link->answers[i].rows);
        arena_free(&link->answers[i].arena);
    }
    free(link);
}

void link_wait(struct link *link, int descriptor, int milliseconds)
{
    link_socket_wait(&link->socket, descriptor, milliseconds);
}

void send_order(struct link *link, struct span identity, const Lockstep__Worker__V1__Order *order)
{
    uint8_t *packed = NEW_ARRAY(uint8_t, protobuf_c_message_get_packed_size(&order->base));
    zmq_send(link->socket.handle, identity.data, identity.size, ZMQ_SNDMORE);
    zmq_send(link->socket.handle, "", 0, ZMQ_SNDMORE);
    zmq_send(link->socket.handle, packed, protobuf_c_message_pack(&order->base, packed), 0);
    free(packed);
}

Lockstep__Worker__V1__Order order_of(Lockstep__Worker__V1__Order__Kind kind)
{
    Lockstep__Worker__V1__Order order = LOCKSTEP__WORKER__V1__ORDER__INIT;
    order.kind = kind;
    return order;
}

void order_folder(const struct link *link, Lockstep__Worker__V1__Order *order, const char *folder)
{
    order->folder = message_bytes(span_of(folder));
    if (is_across_hosts(link)) hosts_translate_folder(link, order, folder);
}

void send_end(struct link *link, struct span identity)
{
    const Lockstep__Worker__V1__Order end = order_of(ORDER_KIND(END));
    send_order(link, identity, &end);
}

void order_group(struct link *link, Lockstep__Worker__V1__Order order)
{
    for (const struct rank *rank = link->ranks; rank < link->ranks + link->rank_count; rank++)
        if (rank->state == RANK_GREETED) send_order(link, buffer_span(&rank->identity), &order);
}

bool is_from(const struct rank *rank, enum rank_state state, const struct received *received)
{
    return rank->state == state && span_equal(received->frames[FRAME_IDENTITY], buffer_span(&rank->identity));
}

void take_error(const struct link *link, uint32_t rank, uint32_t number, ProtobufCBinaryData message,
                struct error *err)
{
    /* To the caller of LoadWeights, "unsupported" means that the call itself is off. */
    const enum error_kind kind = MIN(MAX(number, (uint32_t)ERROR_INVALID), (uint32_t)ERROR_INTERNAL);
    error_set(err, kind == ERROR_UNSUPPORTED ? ERROR_INVALID : kind, "%.*s", (int)message.len,
              message_span(message).data);
    const uint32_t host = host_of_rank(link->settings, rank);
    if (host > 0) error_prefix(err, "host %u", host);
}

void keep_reply(struct link *link, struct arena *kept)
{
    const struct arena other = *kept;
    *kept = link->reply_arena;
    link->reply_arena = other;
}

static enum link_event_kind take_reply(struct link *link, struct received *received, struct link_event *event)
{
    struct error *err = &event->error;
    const Lockstep__Worker__V1__Reply *reply = message_unpack(
        &lockstep__worker__v1__reply__descriptor, received->frames[FRAME_REPLY], &link->reply_arena, err);
    if (is_across_hosts(link) && !hosts_screen(link, reply, received)) return LINK_QUIET;
    if (!reply) return LINK_BROKEN;
    const bool is_question = reply->kind_case == LOCKSTEP__WORKER__V1__REPLY__KIND_QUESTION;
    if (is_question && !check_question(link, reply->question, err)) return LINK_BROKEN;
    if (reply->rank >= link->rank_count || reply->kind_case == LOCKSTEP__WORKER__V1__REPLY__KIND__NOT_SET) {
        error_set(err, ERROR_INTERNAL, "a message from rank %u makes no sense", reply->rank);
        return LINK_BROKEN;
    }
    switch (reply->kind_case) {
    case LOCKSTEP__WORKER__V1__REPLY__KIND_QUESTION: return take_question(link, reply, received);
    case LOCKSTEP__WORKER__V1__REPLY__KIND_UNABLE: return take_unable(link, reply, received, event);
    case LOCKSTEP__WORKER__V1__REPLY__KIND_HELLO: return take_hello(link, reply, received, err);
    case LOCKSTEP__WORKER__V1__REPLY__KIND_STAGED: return take_staged(link, reply->rank, reply->staged, err);
    case LOCKSTEP__WORKER__V1__REPLY__KIND_ADAPTER_LOADED:
        return take_adapter_loaded(link, reply->rank, reply->adapter_loaded);
    case LOCKSTEP__WORKER__V1__REPLY__KIND_BEAT: take_beat(link, reply, received); return LINK_QUIET;
    case LOCKSTEP__WORKER__V1__REPLY__KIND_DRAFTS: return take_drafts(link, reply, received);
    default: return take_result(link, reply, received);
    }
}

/* Returns false if no message waits. */
static bool receive_one(struct link *link, struct link_event *event)
{
    struct received received = {0};
    zmq_msg_t *parts = received.parts;
    size_t count = 0;
    for (size_t i = 0; i < FRAME_COUNT; i++) zmq_msg_init(&parts[i]);
    /* Frames to spare replace the last, or they would be taken for the next message. */
    for (bool more = true; more; count++) {
        const size_t i = MIN(count, (size_t)FRAME_ROWS);
        if (zmq_msg_recv(&parts[i], link->socket.handle, ZMQ_DONTWAIT) < 0) break;
        received.frames[i] = (struct span){zmq_msg_data(&parts[i]), zmq_msg_size(&parts[i])};
        more = zmq_msg_more(&parts[i]);
    }
    if (count > 0) event->kind = take_reply(link, &received, event);
    arena_clear(&link->reply_arena);
    for (size_t i = 0; i < FRAME_COUNT; i++) zmq_msg_close(&parts[i]);
    return count > 0;
}

void link_receive(struct link *link, struct link_event *event)
{
    /* First, since a new rank's connection can reuse an old one's descriptor. */
    event->kind = watch_group(link);
    while (event->kind == LINK_QUIET) {
        if (receive_one(link, event)) continue;
        event->kind = watch_beats(link);
        return;
    }
    event->hello = link->hello;
    event->drafts = link->drafts;
    event->adapter = &link->adapter_load.report;
    event->weights = event->kind == LINK_STAGED ? link->staged.hosts[0].weights : link->weights;
    event->rounded_values = link->staged.rounded_values;
    if (event->kind != LINK_RESULT) return;
    event->result = link->completed->result;
    event->rows = (struct span){zmq_msg_data(&link->completed->rows), zmq_msg_size(&link->completed->rows)};
}
