// Routes the calls of hooked operators with no Python, once Python has decided them.
//
// It is built against the user's own PyTorch by router_build.py, and driven by router.py. A call whose key is
// not known goes to the operator's Python hook, which may answer with a route for the next such call.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <pthread.h>

namespace at {
int get_num_threads(); // ATen/Parallel.h would lengthen the build.
}

namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using i64 = int64_t;
using Key = c10::SmallVector<i64, 96>;
using Stack = std::vector<IValue>;

// No tensor has this key. Python's hooks sit there, and a thread excludes it inside a policy's kernel.
constexpr DispatchKey PYTHON_HOOK = DispatchKey::TESTING_ONLY_GenericWrapper;
constexpr DispatchKeySet BELOW(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
constexpr size_t MOST_ROUTES = 8192;
constexpr i64 WORK_STEPS = 1024; // A line gives the growth of its work over this many steps.
constexpr i64 EVERY_THREAD = -1, ABSENT = -1, GAVE_UP = -1, KEPT_WORKSPACE_BYTES = 16 << 20,
              KEPT_BYTES_PER_THREAD = 4 << 20;

// Reads the words that router.py writes. A list starts with its length.
struct Reader {
    const i64 *at;
    i64 number() { return *at++; }
    c10::IntArrayRef list() {
        c10::IntArrayRef found(at + 1, *at);
        at += 1 + found.size();
        return found;
    }
};

struct Route {
    Key key;
    i64 *tally = nullptr, work = 0;
    std::vector<i64> launches; // Empty for stock.
};

// The routes of one layer at many sizes. Each word of a route is its first value plus a number of its steps.
struct SizeLine {
    Route first, step;
    i64 least = 0, most = -1;

    std::shared_ptr<const Route> at(const Key &key) const {
        if (key.size() != first.key.size()) return nullptr;
        size_t lead = 0;
        for (; !step.key[lead]; lead++)
            if (key[lead] != first.key[lead]) return nullptr;
        i64 steps = (key[lead] - first.key[lead]) / step.key[lead];
        if (steps < least || steps > most) return nullptr;
        for (size_t word = lead; word < key.size(); word++)
            if (key[word] != first.key[word] + steps * step.key[word]) return nullptr;
        auto route = std::make_shared<Route>(first);
        route->work += steps * step.work / WORK_STEPS;
        for (size_t word = 0; word < first.launches.size(); word++)
            route->launches[word] += steps * step.launches[word];
        return route;
    }
};

struct Table {
    std::unordered_map<size_t, std::shared_ptr<const Route>> routes;
    std::vector<SizeLine> lines;
};

// A call that is in Python's hook.
struct Question {
    Table *table;
    const Key *key;
    i64 generation;
};

struct Workspace {
    explicit Workspace(i64 bytes) : bytes(bytes), memory(new (std::nothrow) char[bytes + 63]) {}
    i64 address() const { return (reinterpret_cast<i64>(memory.get()) + 63) & -64; }
    i64 bytes;
    std::unique_ptr<char[]> memory;
};

// Nothing here is ever destroyed, since threads may still compute at exit.
pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
std::atomic<i64> served_thread{0};
std::atomic<bool> serves_deterministic_mode{true};
std::atomic<i64> generation{0};
std::atomic<Workspace *> spare_workspace{nullptr};
thread_local const Question *question = nullptr;

void lock() { pthread_mutex_lock(&mutex); }
void unlock() { pthread_mutex_unlock(&mutex); }
struct Locked {
    Locked() { lock(); }
    ~Locked() { unlock(); }
};

void append_bytes(Key &key, const void *bytes, size_t count) {
    key.push_back(count);
    key.append((count + 7) / 8, 0);
    std::memcpy(key.end() - (count + 7) / 8, bytes, count);
}

// Adds all that a policy can know of an argument. False for a kind that is left to Python.
bool append(Key &key, const IValue &value) {
    enum { NOTHING, TENSOR, INT, BOOL, DOUBLE, STRING, LIST, DEVICE, GENERATOR };
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) {
        key.push_back(NOTHING);
    } else if (value.isTensor()) {
        const c10::TensorImpl &tensor = *value.toTensor().unsafeGetTensorImpl();
        key.append({TENSOR, i64(tensor.key_set().raw_repr()), i64(value.toTensor().scalar_type()),
                    tensor.device().index(), tensor.dim(), tensor.is_wrapped_number()});
        key.append(tensor.sizes().begin(), tensor.sizes().end());
        key.append(tensor.strides().begin(), tensor.strides().end());
        if (tensor.is_wrapped_number()) append_bytes(key, tensor.data(), tensor.itemsize());
    } else if (value.isInt() || value.isBool()) {
        key.append({value.isInt() ? INT : BOOL, value.isInt() ? value.toInt() : value.toBool()});
    } else if (value.isDouble()) {
        double number = value.toDouble();
        key.push_back(DOUBLE);
        append_bytes(key, &number, sizeof number);
    } else if (value.isString()) {
        key.push_back(STRING);
        append_bytes(key, value.toStringRef().data(), value.toStringRef().size());
    } else if (value.isList()) {
        key.append({LIST, i64(value.toListRef().size())});
        for (const IValue &each : value.toListRef())
            if (!append(key, each)) return false;
    } else if (value.isDevice()) {
        key.append({DEVICE, i64(value.toDevice().type()), value.toDevice().index()});
    } else if (value.isGenerator()) {
        key.push_back(GENERATOR); // Any at all leaves the call to stock.
    } else {
        return false;
    }
    return true;
}

size_t hash_of(const Key &key) {
    uint64_t hash = 0;
    for (i64 word : key) hash = ((hash << 5 | hash >> 59) ^ uint64_t(word)) * 0x9e3779b97f4a7c15;
    return hash;
}

// Calls a kernel of the C library, whose csrc/interface.h describes `call`. False if it gave up, or has no
// memory.
bool launch(i64 kernel, const void *problem, Key &call) {
    std::unique_ptr<Workspace> workspace(spare_workspace.exchange(nullptr));
    i64 needed_bytes = 0;
    do {
        if (!workspace || needed_bytes) workspace = std::make_unique<Workspace>(needed_bytes);
        if (!workspace->memory) return false;
        call[0] = workspace->address(), call[1] = workspace->bytes;
        needed_bytes = reinterpret_cast<i64 (*)(const void *, void *)>(kernel)(problem, call.data());
    } while (needed_bytes > 0);
    if (workspace->bytes <= KEPT_WORKSPACE_BYTES + call[2] * KEPT_BYTES_PER_THREAD)
        delete spare_workspace.exchange(workspace.release());
    return needed_bytes != GAVE_UP;
}

// Replaces the arguments with the results. On false, the arguments are still there.
bool replay(const Route &route, Stack &stack, size_t argument_count, i64 threads) {
    c10::SmallVector<at::Tensor, 16> tensors;
    for (auto each = stack.end() - argument_count; each != stack.end(); ++each)
        tensors.push_back(each->isTensor() ? each->toTensor() : at::Tensor());
    Reader reader{route.launches.data()};
    i64 out = reader.number();
    c10::IntArrayRef results = reader.list();
    for (i64 place = 0; out != ABSENT && place < i64(argument_count); place++)
        if (place != out && tensors[place].defined() && tensors[place].is_alias_of(tensors[out]))
            return false;
    for (i64 left = reader.number(); left; left--) {
        auto dtype = c10::ScalarType(reader.number());
        c10::IntArrayRef sizes = reader.list(), strides = reader.list();
        if (out != ABSENT && i64(tensors.size()) == results[0]) tensors.push_back(at::Tensor(tensors[out]));
        else tensors.emplace_back(at::detail::empty_strided_cpu(sizes, strides, dtype));
    }
    for (i64 left = reader.number(); left; left--) {
        i64 kernel = reader.number();
        c10::IntArrayRef problem = reader.list(), places = reader.list(), offsets = reader.list();
        Key call{0, 0, threads};
        for (size_t at = 0; at < places.size(); at++)
            call.push_back(places[at] == ABSENT ? 0 : i64(tensors[places[at]].data_ptr()) + offsets[at]);
        if (!launch(kernel, problem.data(), call)) return false;
    }
    stack.erase(stack.end() - argument_count, stack.end());
    for (i64 place : results) stack.emplace_back(place == ABSENT ? at::Tensor() : tensors[place]);
    return true;
}

struct Hook final : c10::OperatorKernel {
    explicit Hook(Table *table) : table(table) {}

    void operator()(const c10::OperatorHandle &op, DispatchKeySet keys, Stack *stack) {
        DispatchKeySet below = keys & BELOW;
        DispatchKey backend = below.highestPriorityTypeId();
        auto local = c10::impl::tls_local_dispatch_key_set();
        bool is_plain =
            backend == DispatchKey::CPU || backend == DispatchKey::CUDA || backend == DispatchKey::MPS;
        bool is_served = served_thread == EVERY_THREAD || served_thread == i64(pthread_self());
        is_served = is_served && (serves_deterministic_mode || !at::globalContext().deterministicAlgorithms());
        if (!is_served || !is_plain || local.excluded_.has(PYTHON_HOOK) ||
            local.included_.has(DispatchKey::Tracer))
            return op.redispatchBoxed(below, stack);

        i64 threads = at::get_num_threads();
        size_t count = op.schema().arguments().size();
        Key key{threads};
        bool has_key = true;
        for (auto each = stack->end() - count; has_key && each != stack->end(); ++each)
            has_key = append(key, *each);
        Question own{has_key ? table : nullptr, &key, generation};
        if (auto route = has_key ? find(key) : nullptr) {
            bool is_stock = route->launches.empty();
            if (is_stock || replay(*route, *stack, count, threads)) {
                if (route->tally) __atomic_fetch_add(route->tally, route->work, __ATOMIC_RELAXED);
                if (is_stock) op.redispatchBoxed(below, stack);
                return;
            }
        }
        struct Asking {
            const Question *outer;
            ~Asking() { question = outer; }
        } asking{std::exchange(question, &own)};
        op.redispatchBoxed(keys.add(PYTHON_HOOK), stack);
    }

    std::shared_ptr<const Route> find(const Key &key) const {
        size_t hash = hash_of(key);
        Locked locked;
        auto found = table->routes.find(hash);
        if (found != table->routes.end() && found->second->key == key) return found->second;
        for (const SizeLine &line : table->lines)
            if (auto route = line.at(key)) return route;
        return nullptr;
    }

    Table *table;
};

} // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

// Hooks the operator at BackendSelect, for good, and gives its table.
EXPORT Table *uncliff_hook(const char *name, const char *overload) {
    [[maybe_unused]] static int once = pthread_atfork(lock, unlock, unlock);
    struct Quiet : c10::WarningHandler {
        void process(const c10::Warning &) override {} // "Overriding a previously registered kernel"
    } quiet;
    c10::WarningUtils::WarningHandlerGuard guard(&quiet);
    auto *table = new Table;
    auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Hook>(table));
    new auto(c10::Dispatcher::singleton().registerImpl({name, overload}, DispatchKey::BackendSelect,
                                                       std::move(kernel), {}, nullptr, "uncliff"));
    return table;
}

// Takes a thread's identifier, EVERY_THREAD or 0. The calls of other threads go to stock.
EXPORT void uncliff_serve(i64 thread, i64 in_deterministic_mode) {
    served_thread = thread, serves_deterministic_mode = in_deterministic_mode;
}

EXPORT void uncliff_forget(Table *table) {
    Locked locked;
    generation++;
    table->routes.clear();
    table->lines.clear();
}

// Gives the length of the key of the call that this thread's Python hook is serving, or 0.
EXPORT i64 uncliff_asked(Table *table, const i64 **key) {
    if (!question || question->table != table) return 0;
    *key = question->key->data();
    return question->key->size();
}

// Answers that call, unless the routes were forgotten meanwhile.
EXPORT void uncliff_remember(Table *table, i64 *tally, i64 work, const i64 *launches, i64 length) {
    if (!question || question->table != table) return;
    auto route =
        std::make_shared<const Route>(Route{*question->key, tally, work, {launches, launches + length}});
    Locked locked;
    if (question->generation != generation) return;
    if (table->routes.size() >= MOST_ROUTES) table->routes.clear();
    table->routes[hash_of(route->key)] = route;
}

// Likewise sets the table's line of this number.
EXPORT void uncliff_remember_line(Table *table, i64 number, i64 *tally, const i64 *words) {
    Reader reader{words};
    SizeLine line;
    for (Route *route : {&line.first, &line.step}) {
        c10::IntArrayRef key = reader.list(), launches = reader.list();
        *route = {{key.begin(), key.end()}, tally, reader.number(), launches.vec()};
    }
    line.least = reader.number(), line.most = reader.number();
    Locked locked;
    if (!question || question->generation != generation) return;
    table->lines.resize(std::max(table->lines.size(), size_t(number + 1)));
    table->lines[number] = std::move(line);
}
