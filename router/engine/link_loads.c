/* Has the group read new weights and adapters, and gathers what the ranks say of them. */
#include "common/numbers.h"
#include "router/engine/link_state.h"

static void order_staging(struct link *link, Lockstep__Worker__V1__Order__Kind kind, const char *folder)
{
    Lockstep__Worker__V1__Order order = order_of(kind);
    if (folder) order_folder(link, &order, folder);
    order.staging = link->staged.number;
    order_group(link, order);
}

void link_stage(struct link *link, const char *folder)
{
    link->staged = (struct staged){.number = link->staged.number + 1, .awaited_count = link->rank_count};
    order_staging(link, ORDER_KIND(STAGE), folder);
}

void link_discard(struct link *link)
{
    link->staged.awaited_count = 0;
    order_staging(link, ORDER_KIND(DISCARD), NULL);
}

void link_switch(struct link *link)
{
    order_staging(link, ORDER_KIND(SWITCH), NULL);
}

static bool hosts_have_same_weights(const struct link *link, struct error *err)
{
    const struct host_staged *hosts = link->staged.hosts;
    for (uint32_t host = 1; host < link->settings->hosts; host++)
        if (memcmp(&hosts[host].weights, &hosts[0].weights, sizeof hosts->weights) != 0)
            return error_set(err, ERROR_INVALID, "host %u: its weights differ from host 0's", host);
    return true;
}

enum link_event_kind take_staged(struct link *link, uint32_t rank, const Lockstep__Worker__V1__Staged *reply,
                                 struct error *err)
{
    struct staged *staged = &link->staged;
    struct host_staged *host = &staged->hosts[host_of_rank(link->settings, rank)];
    if (reply->staging != staged->number || staged->awaited_count == 0) return LINK_QUIET;
    if (reply->error_kind != ERROR_NONE) {
        take_error(link, rank, reply->error_kind, reply->error, err);
    } else if (host->heard && reply->files_stamp != host->files_stamp) {
        error_set(err, ERROR_UNAVAILABLE, "its files changed while the ranks read them");
    } else {
        host->heard = true;
        host->files_stamp = reply->files_stamp;
        host->weights.low += reply->weights_hash_low;
        host->weights.high += reply->weights_hash_high;
        if (host == staged->hosts) staged->rounded_values += reply->rounded_values;
        if (--staged->awaited_count > 0) return LINK_QUIET;
        if (hosts_have_same_weights(link, err)) return LINK_STAGED;
    }
    staged->awaited_count = 0;
    return LINK_NOT_STAGED;
}

void link_load_adapter(struct link *link, uint32_t place, const char *folder, bool again, struct ids leaving)
{
    link->adapter_load =
        (struct adapter_load){.number = link->adapter_load.number + 1, .awaited_count = link->rank_count};
    Lockstep__Worker__V1__Order order = order_of(ORDER_KIND(LOAD_ADAPTER));
    order_folder(link, &order, folder);
    order.staging = link->adapter_load.number;
    order.adapter = place;
    order.again = again;
    order.n_leaving = leaving.count;
    order.leaving = (uint32_t *)leaving.ids;
    order_group(link, order);
}

void link_drop_adapter(struct link *link, uint32_t place)
{
    Lockstep__Worker__V1__Order order = order_of(ORDER_KIND(DROP_ADAPTER));
    order.adapter = place;
    order_group(link, order);
}

static void explain_other_hash(uint32_t host, uint32_t other, struct error *err)
{
    if (host == other)
        error_set(err, ERROR_UNAVAILABLE, "its files changed while the ranks read them");
    else
        error_set(err, ERROR_INVALID, "host %u: its adapter differs from host %u's", MAX(host, other),
                  MIN(host, other));
}

enum link_event_kind take_adapter_loaded(struct link *link, uint32_t rank,
                                         const Lockstep__Worker__V1__AdapterLoaded *reply)
{
    struct adapter_load *load = &link->adapter_load;
    if (reply->staging != load->number || load->awaited_count == 0) return LINK_QUIET;
    const struct adapter_report report = {.hash = {reply->hash_low, reply->hash_high},
                                          .rank = reply->rank,
                                          .rounded_values = reply->rounded_values};
    const uint32_t host = host_of_rank(link->settings, rank);
    if (load->awaited_count == link->rank_count) load->first_host = host;
    if (reply->error_kind != ERROR_NONE) {
        take_error(link, rank, reply->error_kind, reply->error, &load->report.error);
        load->report.lacks_room = reply->lacks_room;
    } else if (load->awaited_count < link->rank_count &&
               memcmp(report.hash, load->report.hash, sizeof report.hash) != 0) {
        explain_other_hash(host, load->first_host, &load->report.error);
    } else {
        load->report = report;
        return --load->awaited_count == 0 ? LINK_ADAPTER_REPORT : LINK_QUIET;
    }
    load->awaited_count = 0;
    return LINK_ADAPTER_REPORT;
}
