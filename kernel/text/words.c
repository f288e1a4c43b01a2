// Tokenizes captions of plain ASCII: splits them at spaces, and joins the ids that the tokenizer has for each word.

#include "text.h"

#define MOST_BYTES 16384  // Python takes a caption whose ids need more.

typedef struct {
    int lowers;
    PyObject *known, *learn;
} Tokenizer;

// An ampersand may start an HTML entity, which is for Python to repair.
static bool is_plain(const char *text, Py_ssize_t size) {
    unsigned char is_odd = 0;
    for (Py_ssize_t n = 0; n < size; n++) is_odd |= ((unsigned char)(text[n] - ' ') > '~' - ' ') | (text[n] == '&');
    return !is_odd;
}

// Returns a new reference to a word's packed ids.
static PyObject *ids_of(const Tokenizer *tokenizer, const char *start, Py_ssize_t length) {
    PyObject *word = PyUnicode_New(length, 127);
    if (!word) return NULL;
    Py_UCS1 *letters = PyUnicode_1BYTE_DATA(word);
    for (Py_ssize_t n = 0; n < length; n++)
        letters[n] = (Py_UCS1)(start[n] + (tokenizer->lowers && start[n] >= 'A' && start[n] <= 'Z') * ('a' - 'A'));
    PyObject *ids = PyDict_GetItemWithError(tokenizer->known, word);
    Py_XINCREF(ids);
    if (!ids && !PyErr_Occurred()) ids = PyObject_CallFunctionObjArgs(tokenizer->learn, word, NULL);
    Py_DECREF(word);
    if (ids && !PyBytes_Check(ids)) {
        Py_CLEAR(ids);
        PyErr_SetString(PyExc_TypeError, "a word's ids must be packed as bytes");
    }
    return ids;
}

static PyObject *encode(const Tokenizer *tokenizer, PyObject *caption) {
    if (!PyUnicode_Check(caption) || !PyUnicode_IS_COMPACT_ASCII(caption)) Py_RETURN_NONE;
    const char *text = (const char *)PyUnicode_1BYTE_DATA(caption);
    Py_ssize_t size = PyUnicode_GET_LENGTH(caption), used = 0;
    if (!is_plain(text, size)) Py_RETURN_NONE;
    char packed[MOST_BYTES];
    for (Py_ssize_t start = 0, end; start < size; start = end + 1) {
        for (end = start; end < size && text[end] != ' ';) end++;
        if (end == start) continue;
        PyObject *ids = ids_of(tokenizer, text + start, end - start);
        if (!ids) return NULL;
        Py_ssize_t length = PyBytes_GET_SIZE(ids);
        if (length <= MOST_BYTES - used) memcpy(packed + used, PyBytes_AS_STRING(ids), (size_t)length);
        Py_DECREF(ids);
        if ((used += length) > MOST_BYTES) Py_RETURN_NONE;
    }
    return PyBytes_FromStringAndSize(packed, used);
}

PyObject *encode_words(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *captions;
    Tokenizer tokenizer;
    if (!PyArg_ParseTuple(arguments, "O!pO!O", &PyTuple_Type, &captions, &tokenizer.lowers, &PyDict_Type,
                          &tokenizer.known, &tokenizer.learn))
        return NULL;
    PyObject *found = PyList_New(PyTuple_GET_SIZE(captions));
    for (Py_ssize_t n = 0; found && n < PyTuple_GET_SIZE(captions); n++) {
        PyObject *packed = encode(&tokenizer, PyTuple_GET_ITEM(captions, n));
        if (!packed || PyList_SetItem(found, n, packed) < 0) Py_CLEAR(found);
    }
    return found;
}
