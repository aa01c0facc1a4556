/* Carries out the router's orders for adapters; see step.proto. A thread of its own reads the folder and lays
 * out the rank's share. What is left for the step thread comes in short turns, between steps. */
#pragma once

#include "worker/worker.h"

struct adapter_loader;

struct adapter_loader *adapter_loader_create(const struct worker *worker);
/* Empties every place. Takes NULL. */
void adapter_loader_destroy(struct adapter_loader *loader);

struct adapter_order {
    uint32_t place;
    uint64_t number;
    const char *folder;
    const char *served_folder; /* Of the model's weights. */
    struct word_list leaving;
    bool again; /* An earlier group of workers has served it. */
};

/* The orders, which may come during a step. They fail only if they make no sense. */
bool adapter_loader_load(struct adapter_loader *loader, const struct adapter_order *order, struct error *err);
bool adapter_loader_drop(struct adapter_loader *loader, uint32_t place, struct error *err);

/* ---- Only between steps */

/* Begins a load that has been ordered. Returns a descriptor that is readable when it needs a turn, or -1 if
 * there is none. */
int adapter_loader_watch(struct adapter_loader *loader);

/* As AdapterLoaded. */
struct loaded_adapter {
    bool is_known; /* Otherwise there is nothing to answer yet. */
    uint64_t number;
    struct error refusal;
    bool lacks_room;
    struct peft_summary summary;
};

/* It fails only if the device does. */
bool adapter_loader_take_turn(struct adapter_loader *loader, struct loaded_adapter *loaded,
                              struct error *err);
